"""Which params are run-time sizes, and the range that each is compiled for."""

from collections.abc import Iterable, Mapping

from dynfuse.errors import SpecError
from dynfuse.ir.ranges import Ranges
from dynfuse.spec.language.constant_expressions import Params, show, whole_number
from dynfuse.spec.language.params import substitute
from dynfuse.spec.language.sections import Bucket, Invariance
from dynfuse.spec.language.validation import validate
from dynfuse.spec.resolve.states import Carried
from dynfuse.spec.yaml.nodes import YamlNode


def choose_ranges(
    root: YamlNode, params: Params, varying: Iterable[str], carried: Iterable[Carried]
) -> Ranges:
    """For the `varying` params, those under `buckets` and `invariant`, and the open axes of states."""
    ends, invariant = listed_ends(root, params), invariant_ends(root, params)
    values = {name: _read_size(name, root, params) for name in sorted({*varying, *ends, *invariant})}
    for state in carried:
        values |= {state.size_name(axis): state.tensor.shape[axis] for axis in state.open_axes}
    ranges = Ranges.around(values, ends)
    for name, most in invariant.items():
        place = root.nearest("invariant").key_location(name)
        if name in ends:
            raise SpecError(f"invariant: '{name}' has one range, so it can't be under 'buckets' too", place)
        if not 1 <= values[name] <= most:
            raise SpecError(f"invariant: '{name}' must be from 1 to {most}, not {values[name]}", place)
        ranges = ranges.with_invariant(name, most)
    return ranges


def listed_ends(root: YamlNode, params: Params) -> dict[str, list[int]]:
    return {name: _read_ends(name, node, params) for name, node in root.mapping("buckets").items()}


def invariant_ends(root: YamlNode, params: Params) -> dict[str, int]:
    """A param whose end is null is an ordinary one."""
    ends = {
        name: validate(Invariance, {"most": substitute(node, params)}, node, f"invariant '{name}'").most
        for name, node in root.mapping("invariant").items()
    }
    return {name: most for name, most in ends.items() if most}


def _read_ends(name: str, node: YamlNode, params: Params) -> list[int]:
    return validate(Bucket, {"sizes": substitute(node, params)}, node, f"buckets of '{name}'").sizes


def _read_size(name: str, root: YamlNode, params: Mapping[str, object]) -> int:
    try:
        return whole_number(params[name])
    except SpecError:
        section = "invariant" if name in root.mapping("invariant") else "buckets"
        cause = f"{section}: the param '{name}' must be a whole number, not {show(params[name])}"
        raise SpecError(cause, root.nearest(section).key_location(name)) from None
