"""Runs jobs, on this machine or on a cluster, and measures them."""
