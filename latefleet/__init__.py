"""A distributed late-interaction retrieval cluster."""
