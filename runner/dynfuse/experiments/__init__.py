"""Runs that are checked, recorded and repeated: jobs, checks, locks, run folders, sweeps and comparisons."""
