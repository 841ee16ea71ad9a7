"""What scripts/gpu_benchmark.py searches, and what it compares the CUDA back end with."""
