"""The stored index: codec, segments and manifests."""
