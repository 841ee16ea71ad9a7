"""Reaches shards in other processes: chooses a replica, hedges, and fails over."""
