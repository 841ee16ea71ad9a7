"""Changes a stored index: writes, compaction, new codebooks, switches and clean-up."""
