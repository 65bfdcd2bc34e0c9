"""The ways to run a forward pass, each a `Runner`: eager torch, ONNX Runtime and CUDA graphs."""
