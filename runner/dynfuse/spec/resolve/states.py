"""States, and what a step's graph gains so that a device can take one step after another."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dynfuse.errors import Location, SpecError
from dynfuse.graph import GraphBuilder, Stage
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ir.sizes import is_symbolic
from dynfuse.ops import OPERATORS
from dynfuse.spec.data.sources import Fill
from dynfuse.spec.language.constant_expressions import Params

#: The graph's guard: 0 until `until` holds, and from that step on the number of steps, counting it.
OVERRUN = Tensor("steps#overrun", (), DType.I32)


@dataclass(frozen=True)
class State:
    #: The tensor whose value it takes after each step.
    next: str
    #: A core state may be bound, and is returned. Any other stays on the device.
    is_core: bool
    location: Location


@dataclass(frozen=True)
class Zeros(Fill):
    """What a state without data starts from. A device fills it by itself."""

    number: float = 0


@dataclass(frozen=True)
class Carried:
    """An input whose shape is not the declared one: a state as an earlier step left it, or a batch."""

    tensor: Tensor
    #: Those whose sizes were run-time sizes in that step, and so are in the next.
    open_axes: tuple[int, ...] = ()
    #: By axis, for those sizes that it shares with other tensors.
    size_names: Mapping[int, str] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, real: Tensor, ranged: Tensor) -> "Carried":
        open_axes = tuple(axis for axis, extent in enumerate(ranged.shape) if is_symbolic(extent))
        return cls(Tensor(name, real.shape, real.dtype), open_axes)

    def size_name(self, axis: int) -> str:
        return self.size_names.get(axis, f"{self.tensor.name}.shape[{axis}]")


@dataclass(frozen=True)
class Step:
    """Which of a spec's graphs is wanted. By default, that of the first step."""

    #: These inputs are as given here, whatever their declarations say.
    carried: Mapping[str, Carried] = field(default_factory=dict)
    #: What arrays decided in an earlier step. They hold unless others decide anew.
    params: Params = field(default_factory=dict)
    #: Those of them that were run-time sizes.
    varying: tuple[str, ...] = ()
    #: What this step's batch decides, whatever the caller has set.
    overrides: Params = field(default_factory=dict)
    #: Whether it only computes the metrics, and changes no state.
    validates: bool = False


def add_next_values(builder: GraphBuilder, states: Mapping[str, State]) -> dict[str, str]:
    """For each state, a result of the run stage that holds its next value and no other state's.

    A state that is its own next gets none: to the graph it is an input.
    """
    holders: dict[str, str] = {}
    for name, state in states.items():
        if state.next == name:
            continue
        own, following = builder.tensors[name], builder.tensors[state.next]
        if following.dtype is not own.dtype:
            raise SpecError(
                f"tensor '{name}': the state is {own.dtype}, but its next, '{state.next}', is"
                f" {following.dtype}; use cast, or declare the state's dtype",
                state.location,
            )
        holder = state.next
        if holder in holders or not builder.is_result_of_run(holder):
            holder = f"{name}#next"
            builder.add_operation(
                holder, OPERATORS["identity"](), [state.next], [holder], Stage.RUN, state.location
            )
        holders[holder] = name
    return {name: holder for holder, name in holders.items()}


def add_overrun(builder: GraphBuilder, until: str, location: Location | None) -> str:
    """Returns the name of its next value."""
    condition = builder.tensors[until]
    if condition.dtype is not DType.BOOL or condition.size != 1:
        raise SpecError(
            f"steps: 'until' must be a bool of one element, but '{until}' is"
            f" {condition.dtype}{list(condition.shape)}",
            location,
        )

    def add(role: str, operator: str, *inputs: str | int, **attributes: object) -> str:
        name = f"steps#{role}"
        builder.add_operation(name, OPERATORS[operator](**attributes), inputs, [name], Stage.RUN, location)
        return name

    ends = add("until", "reshape", until, shape=[]) if condition.shape else until
    has_ended = add("ended", "logical_or", add("overran", "gt", OVERRUN.name, 0), ends)
    return add("next_overrun", "add", OVERRUN.name, add("increment", "cast", has_ended, to=OVERRUN.dtype))
