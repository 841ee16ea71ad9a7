"""Durable, checksummed files, in a folder or in object storage."""
