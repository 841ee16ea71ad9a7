"""The commands that read the stored documents themselves."""
