"""The cascade on a GPU: Triton kernels, and torch between them."""
