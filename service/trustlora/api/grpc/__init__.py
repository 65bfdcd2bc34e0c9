"""The Open Inference Protocol over gRPC. Each call is answered by a /v2 route, in this process."""
