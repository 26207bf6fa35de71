"""RNN, GRU and LSTM. The inputs of all time steps go through one product, and the steps are unrolled."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import Size, agree
from dynfuse.onnx_import.converters.context import Converters, NodeContext, from_the_start, plus
from dynfuse.ops.rules import require
from dynfuse.tracing.values import Value

Activation = Callable[[Value], Value]
#: From a step's projected input and the states, the hidden one first, to the next states.
Step = Callable[..., tuple[Value, ...]]
#: Of a tensor and some weights.
Product = Callable[[Value, Value], Value]

#: The defaults of each activation's alpha and beta, as far as it has them.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("relu", "tanh", "sigmoid", "softsign", "softplus"), ()),
    **{"leakyrelu": (0.01,), "thresholdedrelu": (1,), "elu": (1,)},
    **{"affine": (1, 0), "scaledtanh": (1, 1), "hardsigmoid": (0.2, 0.5)},
}


def _activate(node: NodeContext, name: str, parameters: Sequence[float], x: Value) -> Value:
    call = node.call
    match name, parameters:
        case "affine", [alpha, beta]:
            return call("add", call("mul", x, alpha), beta)
        case "scaledtanh", [alpha, beta]:
            return call("mul", call("tanh", call("mul", x, beta)), alpha)
        case "thresholdedrelu", [alpha]:
            return call("where", call("gt", x, alpha), x, 0)
    operator = {"leakyrelu": "leaky_relu", "hardsigmoid": "hard_sigmoid"}.get(name, name)
    return call(operator, x, **dict(zip(("alpha", "beta"), parameters, strict=False)))


def activated(node: NodeContext, name: str, given: Sequence[Iterable[float]]) -> Activation:
    """If it has an alpha or a beta, it takes the next from each of those `given`."""
    require(name.lower() in _PARAMETERS, f"the activation {name} is not supported")
    defaults = _PARAMETERS[name.lower()]
    parameters = [next(iter(each), default) for each, default in zip(given, defaults, strict=False)]
    return partial(_activate, node, name.lower(), parameters)


def _activations(node: NodeContext, defaults: Sequence[str]) -> list[Activation]:
    names = [name.decode() for name in node["activations"] or ()] or defaults
    require(len(names) >= len(defaults), f"it needs {len(defaults)} activations, but has {len(names)}")
    given = [iter(node[f"activation_{name}"] or ()) for name in ("alpha", "beta")]
    return [activated(node, name, given) for name in names]


@dataclass(frozen=True)
class _Direction:
    """One direction of a layer. Each method named after a cell gives the bias of its input, and its step."""

    node: NodeContext
    size: Size
    recurrence: Value
    #: Of the input and of the recurrence.
    biases: tuple[Value, Value] | None
    peepholes: Value | None
    activations: Sequence[Activation]

    def _gate(self, number: int, first: Value, *terms: Value | None) -> Value:
        total, clip = plus(self.node, first, *terms), self.node["clip"]
        return self.activations[number](
            self.node.call("clamp", total, min=-clip, max=clip) if clip else total
        )

    def _parts(self, x: Value, count: int) -> list[Value]:
        return self.node.trace.results("split", x, parts=count)

    @property
    def _bias(self) -> Value | None:
        return self.biases and self.node.call("add", *self.biases)

    def rnn(self, product: Product) -> tuple[Value | None, Step]:
        return self._bias, lambda x, hidden: (self._gate(0, product(hidden, self.recurrence), x),)

    def gru(self, product: Product) -> tuple[Value | None, Step]:
        call, trace, split = self.node.call, self.node.trace, 2 * self.size

        def blended(update: Value, candidate: Value, hidden: Value) -> tuple[Value]:
            return (call("add", candidate, call("mul", update, call("sub", hidden, candidate))),)

        def reset_last(x: Value, hidden: Value) -> tuple[Value]:
            recurrent = product(hidden, self.recurrence)
            recurrent = call("add", recurrent, self.biases[1]) if self.biases else recurrent
            own, past = self._parts(x, 3), self._parts(recurrent, 3)
            update, reset = (self._gate(0, own[gate], past[gate]) for gate in range(2))
            return blended(update, self._gate(1, own[2], call("mul", reset, past[2])), hidden)

        if self.node["linear_before_reset"]:
            return self.biases and self.biases[0], reset_last
        of_gates, of_candidate = (
            trace.cut(self.recurrence, 0, *ends) for ends in ((0, split), (split, None))
        )

        def reset_first(x: Value, hidden: Value) -> tuple[Value]:
            update, reset = self._parts(
                self._gate(0, product(hidden, of_gates), trace.cut(x, 1, 0, split)), 2
            )
            past = product(call("mul", reset, hidden), of_candidate)
            return blended(update, self._gate(1, past, trace.cut(x, 1, split, None)), hidden)

        return self._bias, reset_first

    def lstm(self, product: Product) -> tuple[Value | None, Step]:
        call = self.node.call
        peepholes = self.peepholes and self._parts(self.peepholes, 3)

        def gate(number: int, gates: Sequence[Value], cell: Value) -> Value:
            return self._gate(0, gates[number], call("mul", peepholes[number], cell) if peepholes else None)

        def step(x: Value, hidden: Value, cell: Value) -> tuple[Value, Value]:
            # In ONNX's order: input, output, forget, candidate.
            gates = self._parts(call("add", product(hidden, self.recurrence), x), 4)
            admitted = gate(0, gates, cell)
            kept = call("sub", 1, admitted) if self.node["input_forget"] else gate(2, gates, cell)
            cell = call("add", call("mul", kept, cell), call("mul", admitted, self._gate(1, gates[3])))
            return call("mul", gate(1, gates, cell), self.activations[2](cell)), cell

        return self._bias, step


#: For each cell: its gates, its states, and its default activations.
_CELLS = {
    "RNN": (1, 1, ["tanh"]),
    "GRU": (3, 1, ["sigmoid", "tanh"]),
    "LSTM": (4, 2, ["sigmoid", "tanh", "tanh"]),
}


def recurrent_layer(
    node: NodeContext,
    x: Value,
    weights: Value,
    recurrence: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    first_hidden: Value | None = None,
    first_cell: Value | None = None,
    peepholes: Value | None = None,
    *,
    operand: Callable[[Value], Value] = lambda x: x,
) -> tuple[Value, ...]:
    """Each tensor goes through `operand` before it meets the weights."""
    trace, cell = node.trace, node.operator.removeprefix("DynamicQuantize")
    gates, count, defaults = _CELLS[cell]
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(
        node["direction"], []
    )
    require(backwards, f"the direction {node['direction']} is unknown")
    require(x.rank == 3 and x.dtype.is_float, "its input must hold floats, and have rank 3")

    def time_first(value: Value) -> Value:
        return trace.transpose(value, [1, 0, 2]) if node["layout"] else value

    x, size, ways = time_first(x), node["hidden_size"] or recurrence.shape[-1], len(backwards)
    initial = [each and time_first(each) for each in (first_hidden, first_cell)[:count]]
    shapes = {
        "W": (weights, (ways, gates * size, x.shape[2])),
        "R": (recurrence, (ways, gates * size, size)),
        "B": (biases, (ways, 2 * gates * size)),
        "P": (peepholes, (ways, 3 * size)),
        "sequence_lens": (lengths, x.shape[1:2]),
        **{
            f"initial_{name}": (each, (ways, x.shape[1], size))
            for name, each in zip("hc", initial, strict=False)
        },
    }
    for name, (value, shape) in shapes.items():
        require(not value or agree(value.shape, shape), f"its input '{name}' must be shaped {list(shape)}")
    node.require_unrolled(steps := node.fixed(x.shape[0], "its number of time steps"))
    require(steps, "it has no time steps")
    activations = _activations(node, defaults * ways)
    zeros = trace.broadcast(trace.numbers(0, x.dtype), (x.shape[1], size))
    is_live = lengths and _live_steps(node, lengths, steps)

    outputs, finals = [], []
    for way, is_reversed in enumerate(backwards):
        own = partial(_of_direction, node, way)
        halves = biases and trace.results("split", own(biases), parts=2)
        direction = _Direction(
            node,
            size,
            own(recurrence),
            (halves[0], halves[1]) if halves else None,
            peepholes and own(peepholes),
            activations[way * len(defaults) :],
        )
        bias, step = getattr(direction, cell.lower())(lambda a, b: node.call("linear", operand(a), b))
        projected = node.call("linear", operand(x), own(weights), bias)
        states = [trace.item(each, 0, way) if each else zeros for each in initial]
        hidden, final = _unrolled(node, step, projected, states, is_live, is_reversed)
        outputs.append(hidden)
        finals.append(final)
    y = trace.stack(outputs, 1)
    last = (time_first(trace.stack(each, 0)) for each in zip(*finals, strict=True))
    return trace.transpose(y, [2, 0, 1, 3]) if node["layout"] else y, *last


def _of_direction(node: NodeContext, way: int, weights: Value) -> Value:
    if weights.is_numeric:
        return node.trace.derived(weights, way, lambda content: content[way])
    return node.trace.item(weights, 0, way)


def _live_steps(node: NodeContext, lengths: Value, steps: int) -> Value | None:
    """[steps, batch, 1]: whether a step lies within its entry's length. None if all do."""
    if lengths.uniform == steps:
        return None
    trace = node.trace
    # Each length is looked up among the possible ones, so that any other is an error.
    places = from_the_start(node, trace.cast(lengths, DType.I64), steps + 1)
    checked = trace.between_steps(node.call("gather", node.call("arange", stop=steps + 1), places))
    checked.name += "_sequence_lens"
    times = trace.reshape(node.call("arange", stop=steps), (steps, 1, 1))
    return node.call("lt", times, trace.reshape(checked, (*lengths.shape, 1)))


def _unrolled(
    node: NodeContext,
    step: Step,
    inputs: Value,
    states: Sequence[Value],
    is_live: Value | None,
    is_reversed: bool,
) -> tuple[Value, Sequence[Value]]:
    """Every hidden state, and the last states. Past an entry's end, its states stay and it gives zeros.

    An entry of no steps ends with zeros, as in ONNX Runtime, and not with the states that it was given.
    """
    trace, order, rows = node.trace, -1 if is_reversed else 1, []
    for time in range(node.fixed(inputs.shape[0], "its number of time steps"))[::order]:
        following = step(trace.item(inputs, 0, time), *states)
        if is_live:
            now = trace.item(is_live, 0, time)
            following = tuple(node.call("where", now, *pair) for pair in zip(following, states, strict=True))
        states = list(map(trace.between_steps, following))
        rows.append(states[0])
    hidden = trace.stack(rows[::order], 0)
    if not is_live:
        return hidden, states
    has_steps = trace.item(is_live, 0, 0)
    return node.call("where", is_live, hidden, 0), [node.call("where", has_steps, each, 0) for each in states]


CONVERTERS: Converters = dict.fromkeys(_CELLS, recurrent_layer)
