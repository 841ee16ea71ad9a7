"""Arrays derived from a segment's documents, which are stored with it or made when first needed."""
