"""Lets several processes on one Linux machine act as one coordinator."""
