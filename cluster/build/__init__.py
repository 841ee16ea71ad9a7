"""Builds an index on Ray, in units of work that outlive an interruption."""
