"""32-lane SIMD vectors for numba, and the integer dot products built on them."""
