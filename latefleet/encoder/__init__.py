"""Turns text into token vectors: finds a checkpoint, tokenises, and runs the model."""
