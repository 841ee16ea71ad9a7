"""Compresses token vectors: trains a codebook, assigns centroids, and quantises residuals."""
