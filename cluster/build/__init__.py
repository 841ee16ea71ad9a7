"""Builds an index on Ray, in steps that can be resumed. Start with `_Build.run` in driver.py."""
