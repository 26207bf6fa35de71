"""Attention in parts under `grad`. `rewritten` compares each graph with the gradients of the parts."""

import numpy as np
import pytest

from tests.support.graphs import Sketch, rewritten, run_stage
from tests.support.operator_cases import sample


class Layer(Sketch):
    """As exporters write it, with the keys transposed."""

    def __init__(self, *steps, heads=(2, 3), factor=None, is_guarded=False):
        super().__init__()
        self.operands = [self.input(sample(*heads, *shape)) for shape in ((5, 4), (4, 7), (7, 6))]
        q, k, v = self.operands
        self.scores = self.op("matmul", *(self.op("mul", x, factor) if factor else x for x in (q, k)))
        for operator, *others in steps:
            others = [self.input(x) if isinstance(x, np.ndarray) else x for x in others]
            self.operands += [x for x in others if isinstance(x, str)]
            self.scores = self.op(operator, self.scores, *others)
        weights = self.weights = self.op("softmax", self.scores)
        if is_guarded:
            weights = self.op("where", self.op("isnan", weights), 0, weights)
        self.result = self.op("matmul", weights, v)

    def gradients(self, y, *xs):
        found = self.op("grad", self.op("sum_square", y), *xs, results=len(xs))
        return found if xs[1:] else (found,)


PADDING = np.where(np.arange(7) < np.reshape([4, 0], (2, 1, 1, 1)), 0, np.finfo("f4").min).astype("f4")


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([], {}),
        ([("div", 2), ("add", PADDING)], {}),
        ([("add", sample(5, 7))], {"factor": 0.7, "is_guarded": True}),
    ],
)
def test_one_forward_and_one_backward_pass_replace_the_parts(steps, options):
    layer = Layer(*steps, **options)
    names = run_stage(rewritten(layer, layer.result, *layer.gradients(layer.result, *layer.operands[:3])))
    assert [x for x in names if x.startswith(("attention", "matmul", "softmax"))] == [
        "attention",
        "attention_backward",
    ]


def test_a_bias_has_its_gradient_and_each_gradient_has_its_own():
    layer = Layer(("add", sample(3, 5, 7)))
    first = layer.gradients(layer.result, *layer.operands)
    graph = rewritten(layer, *first, *layer.gradients(first[0], *layer.operands))
    assert "softmax" not in run_stage(graph)


@pytest.mark.parametrize("part", ["scores", "weights"])
@pytest.mark.parametrize("order", [1, 2])
def test_a_part_whose_gradient_is_asked_for_stays(part, order):
    layer = Layer(("add", sample(5, 7)))
    (dq,) = layer.gradients(layer.result, layer.operands[0])
    (wanted,) = layer.gradients(layer.result if order == 1 else dq, getattr(layer, part))
    assert "softmax" in run_stage(rewritten(layer, dq, wanted))
    assert layer.values(wanted)[wanted].any()


@pytest.mark.parametrize(
    ("steps", "options"),
    [([("tanh",)], {}), ([("add", 1)], {}), ([("add", sample(7))] * 2, {}), ([], {"heads": (3,)})],
)
def test_what_the_backward_pass_cannot_take_stays_in_parts(steps, options):
    layer = Layer(*steps, **options)
    assert "softmax" in run_stage(rewritten(layer, *layer.gradients(layer.result, *layer.operands)))
