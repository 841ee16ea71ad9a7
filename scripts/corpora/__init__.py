"""Real texts from Debian's archive, and queries for them."""
