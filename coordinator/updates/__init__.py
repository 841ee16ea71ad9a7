"""Keeps a coordinator's index current: its own writes, others' commits, and compaction."""
