"""Reads all documents of one generation, a page at a time."""
