"""A graph becomes groups of nodes, each of which runs as one kernel."""
