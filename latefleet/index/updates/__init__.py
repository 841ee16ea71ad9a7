"""Changes a stored index: writes, swaps, and maintenance (compaction, retraining, clean-up)."""
