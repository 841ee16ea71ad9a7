"""What searches keep of an exhaustive search of the stored vectors."""
