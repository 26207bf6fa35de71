"""A graph becomes groups of nodes, each of which runs as one kernel.

1. `rewrite` simplifies the graph, and `lowering` turns its operators into nodes.
2. `views` inlines every view, and `layout` picks the memory order of what remains.
3. `growth` gathers nodes around contractions, reductions and maps, where `placement` finds that legal.
4. `assembly` composes each group's expressions, and `prologues` inlines cheap groups into their readers.
5. `attribution` names the operations that ended up in each group.

Where `pairwise` and `recomputation` find large tensors that need not be stored, steps 3 to 5 run again.
Last, `concatenation` has kernels write their results straight into the tensor that joins them.
"""
