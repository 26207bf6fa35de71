"""Whether a spec's products multiply 8-bit codes."""

from dynfuse.fusion.passes import fuse_graph
from dynfuse.graph import Stage
from dynfuse.ir.anchors import Contraction
from dynfuse.target import TargetName, typical_target


def code_formats(graph):
    """For each product in the run stage, its operands' formats, as in "u8 i8", or else "floats"."""
    groups = fuse_graph(graph, typical_target(TargetName.PORTABLE), fuse=True)
    products = (x.anchor for x in groups if x.stage is Stage.RUN and isinstance(x.anchor, Contraction))
    return [" ".join(x.format for x in each.codes) if each.codes else "floats" for each in products]
