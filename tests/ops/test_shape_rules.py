import re

import pytest

from dynfuse.errors import SpecError
from tests.support.graphs import Sketch
from tests.support.operator_cases import case, sample

X, IMAGE, HEADS = sample(2, 3), sample(1, 4, 4, 6), sample(1, 4, 5, 8)

REFUSALS = [
    (case("add", X, sample(2)), "cannot broadcast shapes [2, 3] and [2]"),
    (case("clamp", sample(2, dtype="u8"), min=-1), "u8 cannot hold the bound -1"),
    (case("arange", stop=3, step=0), "step cannot be 0"),
    (case("arange", stop=float("nan")), "must be finite"),
    (case("arange", stop=3, step=0.5), "needs a float dtype"),
    (case("arange", stop=300, dtype="u8"), "u8 cannot hold the value 299"),
    (case("reshape", X, shape=[4, -1]), "cannot reshape [2, 3], which has 6 elements, to [4, -1]"),
    (case("reshape", X, shape=[-1, -1]), "only one size may be -1"),
    (case("reshape", X, shape=[-2, -3]), "no size but -1 may be negative"),
    (case("reshape", sample(0), shape=[0, -1]), "ambiguous"),
    (case("transpose", X, perm=[0]), "must name each axis"),
    (case("transpose", X, perm=[1, -1]), "repeated"),
    (case("broadcast", X, shape=[3]), "cannot broadcast x"),
    (case("concat", X, sample(3, 2), axis=0), "cannot join shapes [2, 3] and [3, 2]"),
    (case("concat", X, sample(2), axis=1), "cannot join"),
    (case("stack", X, sample(3)), "cannot stack shapes [2, 3] and [3]"),
    (case("stack", X, X, axis=3), "axis 3 is out of range for a result of rank 3"),
    (case("roll", X, shift=[1, 2]), "one number for each axis"),
    (case("full", X, shape=[3]), "cannot broadcast value"),
    (case("full", 300, shape=[2], dtype="u8"), "u8 cannot hold the number 300"),
    (case("one_hot", X, num_classes=3), "needs integers"),
    (case("dropout", X, sample(2, dtype="i32")), "counter must be one integer"),
    (case("split", X), "either parts or sizes"),
    (case("split", X, parts=2), "size 3 into 2 equal parts"),
    (case("split", X, sizes=[1, 1]), "size 3 into sizes [1, 1]"),
    (case("slice", X, starts=[0], ends=[1, 1]), "equally long"),
    (case("slice", X, starts=[0], ends=[1], steps=[0]), "step cannot be 0"),
    (case("pad", X, pads=[[1, 1]]), "pair for each axis"),
    (case("pad", sample(0), pads=[[1, 1]], mode="edge"), "empty axis"),
    (case("pad", sample(2, dtype="i32"), pads=[[1, 1]], value=0.5), "i32 cannot hold the value 0.5"),
    (case("scatter_elements", X, sample(2, 4, dtype="i32"), 1), "must fit in [2, 3] but for axis 0"),
    (case("scatter_elements", X, sample(2, 2, dtype="i32"), X), "cannot broadcast values"),
    (case("scatter_nd", X, sample(3, dtype="i32"), 1), "can name only the axes that x has"),
    (case("scatter_nd", X, X, X), "indices must be integers"),
    (case("sum", X, axis=2), "axis 2 is out of range for shape [2, 3]"),
    (case("max", sample(3, 0), axis=1), "is empty"),
    (case("argmin", sample(0)), "is empty"),
    (case("softmax", sample()), "out of range"),
    (case("layer_norm", X, sample(2)), "cannot broadcast scale"),
    (case("batch_norm", X, *[sample(2)] * 4), "scale must be shaped [3]"),
    (case("matmul", X, X), "the inner sizes are 3 and 2"),
    (case("matmul", X, 2), "scalar"),
    (case("matmul", sample(2, 1, 1), sample(3, 1, 1)), "cannot broadcast batch shapes [2] and [3]"),
    (case("linear", X, sample(3, 4)), "must end in 4"),
    (case("linear", X, X, sample(3)), "bias must be shaped [2]"),
    (case("conv2d", X, IMAGE), "x must be shaped nhwc"),
    (case("conv2d", IMAGE, sample(8, 6, 3, 3)), "has 6 channels"),
    (case("conv2d", IMAGE, sample(5, 1, 1, 3), groups=2), "does not divide 5"),
    (case("conv2d", IMAGE, sample(5, 3, 3, 6), dilation=2), "size 5 does not fit"),
    (case("conv2d", IMAGE, sample(5, 0, 3, 6)), "empty kernel"),
    (case("conv2d", IMAGE, IMAGE, padding=[1, 1, 1]), "padding must be"),
    (case("max_pool2d", IMAGE, kernel=[1, 1, 1]), "kernel must be a number or [h, w]"),
    (case("avg_pool2d", IMAGE, kernel=2, padding=2), "less than the kernel"),
    (case("resize", sample(1, 2, 2, 3, dtype="u8"), size=[4, 4], mode="bilinear"), "needs floats"),
    (case("conv_weight_gradient", IMAGE, IMAGE, kernel=3), "g must be shaped [1, 2, 2, 6]"),
    (case("argmax_pool", IMAGE, IMAGE, kernel=2), "y must be shaped [1, 2, 2, 6]"),
    (case("argmax_pool", IMAGE, IMAGE, kernel=1, dtype="f32"), "dtype must be an integer type"),
    (case("unpool", IMAGE, size=4, kernel=2), "g must be shaped [1, 2, 2, 6]"),
    (case("resize", IMAGE, size=2, antialias=True), "antialias needs the mode bilinear or bicubic"),
    (case("resize", sample(1, 0, 2, 3), size=[4, 4]), "no pixels"),
    (case("attention", X, X, X), "q must be shaped [batch, heads, length, dim]"),
    (case("attention", HEADS, *[sample(1, 3, 5, 8)] * 2), "multiple"),
    (case("attention", HEADS, HEADS, sample(1, 4, 6, 8)), "k and v must agree"),
    (case("attention", HEADS, *[sample(1, 4, 5, 7)] * 2), "q and k must agree"),
    (case("attention", HEADS, *[sample(1, 4, 6, 8)] * 2, causal=True), "use start or end"),
    (case("attention", HEADS, HEADS, HEADS, window=2), "window needs causal"),
    (case("attention", HEADS, HEADS, HEADS, X), "cannot broadcast the mask"),
]


@pytest.mark.parametrize(("refused", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_a_refusal_names_the_operator_and_the_cause(refused, cause):
    with pytest.raises(SpecError, match=f"^{refused.operator}: .*{re.escape(cause)}"):
        Sketch().op(refused.operator, *refused.inputs, **refused.attributes)
