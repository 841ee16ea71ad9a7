"""A segment's metadata index: sorted terms, each with the documents that have it."""
