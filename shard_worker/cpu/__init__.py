"""The cascade's stages as SIMD kernels."""
