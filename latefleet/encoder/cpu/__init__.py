"""BERT and ModernBERT in numba kernels: tokens in SIMD lanes, linear layers in 16-bit integers."""
