"""One shard: the cascade, its kernels and its server."""
