"""The local cluster, the load and the faults that scripts/drills.py uses."""
