"""Which documents a shard holds, which of them a search may find, and their stored fields."""
