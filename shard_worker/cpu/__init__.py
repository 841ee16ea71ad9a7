"""The cascade on a CPU, as numba SIMD kernels. `scratch.py` defines the terms they share."""
