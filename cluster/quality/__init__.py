"""Measures what a search loses, and chooses settings that lose less."""
