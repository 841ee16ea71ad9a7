"""The parts of scripts/drills.py."""
