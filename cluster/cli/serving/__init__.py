"""The commands that plan, start, inspect and resize a cluster."""
