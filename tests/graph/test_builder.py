import math
import re

import pytest

from dynfuse.errors import Location, SpecError
from dynfuse.graph import Number, Stage
from dynfuse.ir.dtypes import DType
from dynfuse.ops import OPERATORS
from tests.support.graphs import Sketch
from tests.support.operator_cases import case, sample

FLOAT, HALF, BYTE, FLAG = (sample(3, dtype=dtype) for dtype in ("f32", "f16", "u8", "bool"))


@pytest.mark.parametrize(
    ("given", "numbers"),
    [
        (case("add", HALF, 1e-9), [Number(1e-9, DType.F16)]),
        (case("add", 255.0, BYTE), [Number(255, DType.U8)]),
        (case("add", sample(3, dtype="u64"), 2**64 - 1), [Number(2**64 - 1, DType.U64)]),
        (case("mul", FLOAT, True), [Number(1.0, DType.F32)]),
        (case("where", FLAG, 1, 0), [Number(1.0, DType.F32), Number(0.0, DType.F32)]),
        (case("where", True, BYTE, 0), [Number(True, DType.BOOL), Number(0, DType.U8)]),
        (case("gather", FLOAT, -1), [Number(-1, DType.I64)]),
        (case("cast", 0.1, to="f64"), [Number(0.1, DType.F64)]),
    ],
)
def test_a_number_takes_its_partners_dtype(given, numbers):
    sketch = Sketch()
    (operation,) = sketch.graph(sketch.op(given.operator, *given.inputs, **given.attributes)).operations
    assert repr([operand for operand in operation.inputs if isinstance(operand, Number)]) == repr(numbers)


@pytest.mark.parametrize(
    ("refused", "cause"),
    [
        (case("add", FLOAT), "expected the inputs add(a, b), but got 1"),
        (case("layer_norm", *[FLOAT] * 4), "layer_norm(x, scale?, bias?), but got 4"),
        (case("concat", axis=0), "but got 0"),
        (case("add", FLOAT, HALF), "'x1' is f32 and 'x2' is f16; convert one, as in cast(x2, to=f32)"),
        (case("mul", FLAG, HALF), "cast(x1, to=f16)"),
        (case("mul", FLAG, BYTE), "cast(x1, to=u8)"),
        (case("sum", FLOAT, 0), "but got 2; attributes are given by name: axis=, keepdims="),
        (case("div", BYTE, 2), "use floor_div (//), or cast"),
        (case("mean", BYTE), "needs floats, but 'x1' is u8"),
        (case("where", FLOAT, 1, 2), "condition must be bool"),
        (case("gather", FLOAT, FLOAT), "indices must be integers"),
        (case("add", BYTE, 256), "u8 cannot hold the number 256"),
        (case("mul", BYTE, 0.5), "u8 cannot hold the number 0.5"),
        (case("add", BYTE, math.nan), "u8 cannot hold the number nan"),
        (case("add", FLOAT, 10**400), "too large for f32"),
        (case("neg", "missing"), "unknown tensor 'missing'"),
        (case("split", FLOAT, parts=3), "gives 3 results, but the output names 1"),
        (case("reshape", FLOAT, shape=[1] * 8 + [3]), "has rank 9, and the limit is 8"),
        (case("broadcast", FLOAT, shape=[2**40, 2**40, 3]), "too large"),
    ],
)
def test_bad_operands_are_refused(refused, cause):
    with pytest.raises(SpecError, match=re.escape(cause)):
        Sketch().op(refused.operator, *refused.inputs, **refused.attributes)


@pytest.mark.parametrize("outputs", [["x", "y", "z"], ["y", "z", "y"]])
def test_a_tensor_is_written_once_and_the_refusal_has_its_place(outputs):
    sketch, place = Sketch(), Location("spec.yaml", 3, 5)
    x = sketch.input(FLOAT, name="x")
    with pytest.raises(SpecError, match=f"'{outputs[0]}' is written twice") as refusal:
        sketch.builder.add_operation("cut", OPERATORS["split"](parts=3), [x], outputs, None, place)
    assert refusal.value.location == place


def test_work_on_constants_is_prepared_unless_it_asks_to_run():
    sketch = Sketch()
    prepared = sketch.op("exp", sketch.constant(FLOAT))
    forced = sketch.op("neg", prepared, stage=Stage.RUN)
    outputs = sketch.op("abs", forced), sketch.op("add", prepared, FLOAT), sketch.op("arange", stop=3)
    stages = [operation.stage for operation in sketch.graph(*outputs).operations]
    assert stages == ["prepare", "run", "run", "run", "prepare"]
    with pytest.raises(SpecError, match=f"needs '{forced}', which is computed in the run stage"):
        sketch.op("abs", outputs[0], stage=Stage.PREPARE)


def test_preparing_what_varies_names_the_input():
    sketch = Sketch()
    derived = sketch.op("exp", sketch.input(FLOAT, name="frame"))
    with pytest.raises(SpecError, match="needs the input 'frame', which is not constant"):
        sketch.op("neg", derived, stage=Stage.PREPARE)


def test_an_output_must_be_written():
    sketch = Sketch()
    with pytest.raises(SpecError, match="no operator writes 'x'"):
        sketch.graph(sketch.input(FLOAT, name="x"))
