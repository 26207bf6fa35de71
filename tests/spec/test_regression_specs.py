import pytest

from tests.support.specs import SPECS, document, load, refusal


@pytest.mark.parametrize("path", sorted((SPECS / "regression").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_loads_or_is_refused_as_it_expects(path):
    if cause := document(path).header().expected_error:
        assert cause in refusal(path).cause
        return
    spec = load(path)
    for name, entry in spec.inputs.items():
        assert spec.load(name).dtype == entry.tensor.dtype.numpy
    for name in spec.expect.tensors:
        assert spec.expected(name).shape == spec.graph.tensors[name].shape
