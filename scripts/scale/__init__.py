"""Builds and measures indexes of millions of documents and a billion vectors."""
