"""A shard's internal gRPC port."""
