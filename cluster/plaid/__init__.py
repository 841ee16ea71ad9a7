"""Imports an index that colbert-ai wrote, without encoding or quantising it again."""
