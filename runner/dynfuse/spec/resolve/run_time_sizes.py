"""Which params are run-time sizes, and the range that each is compiled for."""

from collections.abc import Iterable, Mapping

from dynfuse.errors import SpecError
from dynfuse.ir.ranges import Ranges
from dynfuse.spec.language.constant_expressions import Params, show, whole_number
from dynfuse.spec.language.params import substitute
from dynfuse.spec.language.sections import Bucket
from dynfuse.spec.language.validation import validate
from dynfuse.spec.resolve.states import Carried
from dynfuse.spec.yaml.nodes import YamlNode


def choose_ranges(
    root: YamlNode, params: Params, varying: Iterable[str], carried: Iterable[Carried]
) -> Ranges:
    """For the `varying` params, those under `buckets`, and the open axes of states."""
    ends = listed_ends(root, params)
    values = {name: _read_size(name, root, params) for name in sorted({*varying, *ends})}
    for state in carried:
        values |= {state.size_name(axis): state.tensor.shape[axis] for axis in state.open_axes}
    return Ranges.around(values, ends)


def listed_ends(root: YamlNode, params: Params) -> dict[str, list[int]]:
    return {name: _read_ends(name, node, params) for name, node in root.mapping("buckets").items()}


def _read_ends(name: str, node: YamlNode, params: Params) -> list[int]:
    return validate(Bucket, {"sizes": substitute(node, params)}, node, f"buckets of '{name}'").sizes


def _read_size(name: str, root: YamlNode, params: Mapping[str, object]) -> int:
    try:
        return whole_number(params[name])
    except SpecError:
        cause = f"buckets: the param '{name}' must be a whole number, not {show(params[name])}"
        raise SpecError(cause, root.nearest("buckets").key_location(name)) from None
