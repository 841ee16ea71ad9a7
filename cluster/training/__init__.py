"""Trains a checkpoint: mine negatives, score them with a teacher, and fit, on Ray Train."""
