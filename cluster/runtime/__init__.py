"""Runs work on Ray: starts or joins it, surveys its nodes, and keeps pools of workers."""
