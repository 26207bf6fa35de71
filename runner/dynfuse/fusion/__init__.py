"""A graph becomes groups of nodes, each of which runs as one kernel. `passes` runs these steps in order.

1. `lower` turns operators into a graph of nodes, and inlines every view.
2. `grow` gathers nodes around anchors, reductions and maps, wherever that is legal.
3. `recompute` writes cheap values into their readers. If that changes the nodes, the groups grow again.
4. `state` updates a loop's states in place.

`attribution` names the operations that ended up in each group.
"""
