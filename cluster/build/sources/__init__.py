"""What a build can read: files, vectors folders, a stream of parts, or another index."""
