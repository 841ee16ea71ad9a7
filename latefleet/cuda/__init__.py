"""Running torch on a GPU with few launches: streams, and a cache of CUDA graphs."""
