import pytest

from dynfuse import SpecError, run_reference
from tests.support.specs import SPECS, document, load


@pytest.mark.parametrize("path", sorted((SPECS / "regression").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_loads_or_is_refused_as_it_expects(path):
    if cause := document(path).header().expected_error:
        with pytest.raises(SpecError) as caught:
            run_reference(path)
        assert cause in caught.value.cause
        return
    spec = load(path)
    for name, entry in spec.inputs.items():
        assert spec.load(name).dtype == entry.tensor.dtype.numpy
    results = run_reference(path) if spec.expect.tensors and spec.has_steps else spec.graph.tensors
    for name in spec.expect.tensors:
        assert spec.expected(name).shape == results[name].shape
