"""One search over many shards: encode, broadcast, merge, fetch."""
