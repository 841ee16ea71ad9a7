"""The stages' Triton kernels. They read all depths and counts on the GPU, not at their launch."""
