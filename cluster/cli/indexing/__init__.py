"""The commands that make or change an index, or a model for one."""
