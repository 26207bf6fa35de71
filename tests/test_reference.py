import numpy as np
import pytest

from dynfuse.errors import SpecError
from dynfuse.ops import as_tuple
from tests.support.graphs import Sketch, reference_of
from tests.support.operator_cases import GROUPS, array

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("group", GROUPS)
def test_results_are_new_arrays_of_the_inferred_type_and_inputs_are_left_alone(group):
    for case in GROUPS[group]:
        sketch = Sketch()
        inputs = [
            np.broadcast_to(x, x.shape) if isinstance(x, np.ndarray) else x for x in case.inputs
        ]  # Read-only.
        outputs = as_tuple(sketch.op(case.operator, *inputs, results=case.results, **case.attributes))
        for name, value in sketch.values(*outputs).items():
            tensor = sketch.builder.tensor(name)
            assert (value.shape, value.dtype) == (tensor.shape, tensor.dtype.numpy), case
            assert value.flags.owndata, case


@pytest.mark.parametrize(
    ("dtype", "step", "wanted"),
    [
        ("f16", 2**-12, 2**-12),
        ("bf16", 2**-12, 2**-12),
        ("bf16", 2**-30, 0),
        ("f32", 2**-30, 0),
        ("f64", 2**-30, 2**-30),
    ],
)
def test_intermediate_precision(dtype, step, wanted):
    sketch = Sketch()
    y = sketch.op("sub", sketch.op("add", array([1], dtype), step), 1)
    assert sketch.values(y)[y].tolist() == [wanted]


def test_casts_and_outputs_round_but_keeping_a_tensor_changes_nothing():
    sketch = Sketch()
    total = sketch.op("add", array([1], "f16"), 2**-12)
    plain, through_cast = (sketch.op("sub", x, 1) for x in (total, sketch.op("cast", total, to="f16")))
    values = sketch.values(plain, through_cast, keep=[total])
    assert [values[name].item() for name in (plain, through_cast, total)] == [2**-12, 0, 1]
    assert sketch.values(plain, total)[plain].item() == 0


def test_a_number_is_held_in_f32_or_beside_f64_in_f64():
    assert reference_of("mul", array([60000], "f16"), 1e-9).item() == np.float16(6e-5)
    assert reference_of("eq", array([0.1]), 0.1).item()
    assert reference_of("eq", array([0.1], "f64"), 0.1).item()


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_refused(index):
    with pytest.raises(SpecError, match=f"index {index} is out of range for an axis of size 3"):
        reference_of("gather", array([1, 2, 3]), array([0, index], "i32"))


def test_an_unknown_tensor_cannot_be_kept():
    sketch = Sketch()
    y = sketch.op("neg", sketch.input(array([1]), name="frame"))
    with pytest.raises(SpecError, match="unknown tensor 'fram'; did you mean 'frame'"):
        sketch.values(y, keep=["fram"])
