"""The request and reply formats of the Open Inference Protocol."""
