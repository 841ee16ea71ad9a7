"""A build's first pass: reads the whole corpus, checks it, and counts its vectors."""
