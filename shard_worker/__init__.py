"""Searches one shard of an index: the cascade, its CPU and GPU kernels, and its gRPC port."""
