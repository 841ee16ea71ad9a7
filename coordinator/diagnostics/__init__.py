"""Shows why a document was found or lost, and how often searches lose one."""
