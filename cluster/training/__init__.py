"""Trains a model on Ray Train: mines negatives, scores them with a teacher, and fits."""
