"""The modules of scripts/benchmark.py, which compares latefleet with other engines (peers)."""
