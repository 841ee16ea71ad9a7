"""Keeps a service's coordinators and replicas running on Ray, and changes their layout."""
