"""Every operator with run-time sizes: in its operands' shapes, its attributes and its numbers."""

import pytest

from dynfuse.errors import SpecError
from dynfuse.fusion.lower.operations import lower
from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.bounded import OpenSizeError, Question
from dynfuse.ir.ranges import Ranges
from dynfuse.ops import OPERATORS, as_tuple
from dynfuse.target import TargetName, typical_target
from tests.support.graphs import Sketch
from tests.support.operator_cases import GROUPS
from tests.support.sized import check_range
from tests.support.sized_cases import BOUNDS, SIZE, sized_cases

#: These name axes, so no operator takes a range of them.
AXES = {"axis", "axes", "perm", "batch_dims"}
#: Each value of these gets its own plan.
NEED_VALUES = {
    ("conv_transpose1d", "dilation"),
    *((f"conv_transpose{rank}d", "stride") for rank in (1, 2, 3)),
    ("dropout", "rate"),
    ("quantized", "bits"),
    ("resize", "scale"),
    ("resize_gradient", "scale"),
    ("split", "parts"),
}


def shapes_of(case):
    sketch = Sketch()
    names = sketch.op(case.operator, *case.inputs, results=case.results, **case.attributes)
    return [sketch.builder.tensors[name].shape for name in as_tuple(names)]


def test_an_operator_serves_a_range_or_asks_about_it():
    target, served, need_values = typical_target(TargetName.MMA), set(), set()
    groups = [name for name in GROUPS if name.partition("-")[2] in ("", "f16", "i8")]
    cases = (case for name in (*groups, "elementwise-bool") for case in GROUPS[name])
    for sized in (each for case in cases for each in sized_cases(case)):
        sketch, operator = Sketch(), sized.case.operator
        try:
            graph = sketch.graph(*sized.add_to(sketch)[0])
            lower(graph, target, fuse=True)
        except OpenSizeError as error:
            if error.question is Question.VALUE and sized.varied not in AXES:
                need_values.add((operator, sized.varied))
            continue
        except SpecError:  # Such as for a reshape that no longer fits.
            continue
        assert sized.varied not in AXES
        served.add(operator)
        for value in BOUNDS:
            real = RangedGraph(graph).at(Ranges({"n": SIZE}, {"n": BOUNDS}, {"n": value}))
            assert [real.tensors[name].shape for name in real.outputs] == shapes_of(sized.at(value))
    assert need_values == NEED_VALUES
    # The first takes only constants, and the second is never lowered.
    assert OPERATORS.keys() - served == {"quantized", "grad"}


PHOTO = "x: f32[1, $h, $w, 3]", {"h": (5, 64), "w": (17, 64)}
ROWS = "x: f32[3, $n]", {"n": (5, 64)}
INDEXED = "x: f32[$n, 2]; i: i32[$m, 2]; v: f32[$m, 2]"
RANGES = {
    **{
        f"{mode} to a fixed size": (*PHOTO, f"resize(x, size=[14, 24], mode={mode})")
        for mode in ("nearest", "bilinear", "bicubic")
    },
    "by a factor": (*PHOTO, "resize(x, size=[$h * 3 // 2, $w * 2], scale=[1.5, 2], mode=bilinear)"),
    "aligned": (*PHOTO, "resize(x, size=[$w, $h // 3], coordinates=align_corners, rounding=ceil)"),
    "last window": (*PHOTO, "avg_pool2d(x, kernel=3, stride=2, padding=1, ceil_mode=true)"),
    "whole window": (*PHOTO, "avg_pool2d(x, kernel=[$h, $w])"),
    "reflected": (*ROWS, "pad(x[:, :-4], pads=[[0, 0], [$n, 3]], mode=reflect)"),
    "positions": (*ROWS, "x * arange(stop=$n, dtype=f32) + cast(arange(start=$n, stop=0, step=-1), to=f32)"),
    "noise": (*ROWS, "x + random_uniform(7, shape=[3, $n])"),
    "rolled": (*ROWS, "stack(roll(x, shift=7, axis=1), roll(x, shift=-$n), squeeze(x[None]), axis=-1)"),
    "spread": (*ROWS, "where(any(x > 2, axis=1), std(x, axis=1), var(dropout(x, 3), axis=1) * log2($n))"),
    "classes": (*ROWS, "one_hot(argmax(x, axis=1), num_classes=$n, dtype=f32) * full(1 / $n, shape=x.shape)"),
    "few updates": (INDEXED, {"n": (5, 16), "m": (2, 4)}, "scatter_elements(x, i, v)"),
    "levels of updates": (INDEXED, {"n": (5, 16), "m": (2, 300)}, "scatter_elements(x, i, v, reduce=add)"),
}


@pytest.mark.parametrize("name", RANGES)
def test_one_plan_is_right_throughout_its_ranges(name, placement):
    declarations, bounds, formula = RANGES[name]
    check_range(declarations, f"y = {formula}", bounds=bounds, placement=placement)
