"""The transformer below the projection: the architectures that latefleet knows, and all others."""
