"""The public gRPC services, and the checks that a request passes to reach them."""
