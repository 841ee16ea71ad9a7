"""Checkpoints that list their modules in modules.json, as sentence-transformers does."""
