"""The command line, and everything that starts or places Ray work."""
