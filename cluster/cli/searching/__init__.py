"""The commands that search, or measure searches."""
