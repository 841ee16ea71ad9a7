"""The stored index: its manifests and segments, and how they are read and built."""
