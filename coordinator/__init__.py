"""Encodes a query once, broadcasts it to shards, merges their answers and fetches the winners."""

from coordinator.searcher import Searcher

__all__ = ["Searcher"]
