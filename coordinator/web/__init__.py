"""The HTTP port: the gRPC services as JSON, colbert-ai's route, and the console."""
