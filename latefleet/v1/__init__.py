"""Stubs that scripts/generate_stubs.py makes from protos/latefleet/v1."""
