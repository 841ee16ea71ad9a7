"""Readers of corpora, vectors folders, queries and relevance judgments."""
