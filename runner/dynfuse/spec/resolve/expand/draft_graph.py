"""The graph under construction: its names, its declarations, and the jobs that are still to add to it."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from dynfuse.errors import Location, SpecError, suggestion
from dynfuse.graph import GraphBuilder
from dynfuse.graph.model import Graph, Operation, Stage
from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.bounded import asked_by
from dynfuse.ir.expr import Tensor
from dynfuse.ops import OPERATORS, Operator
from dynfuse.ops.gradients import Grad
from dynfuse.spec.language.params import placed
from dynfuse.spec.language.sections import Declaration
from dynfuse.spec.resolve.expand.counters import equal_counters, without_repeats
from dynfuse.spec.resolve.expand.finished_graph import FinishedGraph
from dynfuse.spec.resolve.expand.packed_constants import add_packed_constant
from dynfuse.spec.resolve.expand.scheduler import Job, Need, Resumable, Scheduler, prefixes
from dynfuse.spec.resolve.inputs import Declared, Input, Inputs, UnboundError
from dynfuse.spec.resolve.states import OVERRUN, State, Zeros, add_next_values, add_overrun
from dynfuse.spec.resolve.training import PREFIX as TRAIN_PREFIX
from dynfuse.spec.size_limits import Expansion

#: A tensor's name in the graph, or a number.
Operand = str | int | float | bool


class DraftGraph:
    def __init__(self, inputs: Inputs, declared: dict[str, Declared]) -> None:
        self.scheduler = Scheduler(self._add_weight)
        self.inputs: dict[str, Input] = {}
        self.settler = inputs
        self._builder = GraphBuilder()
        self._tensors = self._builder.tensors
        self._top_level = declared
        #: Declarations of tensors that operators write, with the names that those have in the graph.
        self._computed: list[tuple[str, Declared]] = []
        #: The same, by those names.
        self._local: dict[str, Declared] = {}
        self._declared_inputs: dict[str, Declared] = {}
        self._states: dict[str, State] = {}
        #: Not the errors themselves, whose tracebacks would keep the caller's pipeline until a collection.
        self._unbound: dict[str, tuple[str, Location | None]] = {}
        self._operation_names: Counter[str] = Counter()
        self.expansion = Expansion()

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self._tensors

    @property
    def operations(self) -> Sequence[Operation]:
        return self._builder.operations

    @property
    def trainable(self) -> list[str]:
        return [name for name, entry in self.inputs.items() if entry.is_trained]

    def set_next(self, weight: str, following: str) -> None:
        self._states[weight] = State(following, True, self.inputs[weight].location)

    def refuse_untrained(self, reached: Container[str]) -> None:
        for name in () if self.settler.validates else self.trainable:
            if name not in reached:
                cause = "it is trainable, but the loss does not depend on it in a way that has a gradient"
                raise self._declared_inputs[name].refusal(cause, "trainable")

    def is_known(self, name: str) -> bool:
        places = (self._tensors, self.scheduler.writers, self._top_level, self._unbound)
        return any(name in place for place in places) or self.settler.find_weights(name) is not None

    def tensor(self, name: str, location: Location | None) -> Resumable[Tensor]:
        if name not in self._tensors:
            yield Need(name, location)
        return self._tensors[name]

    def add_operation(
        self,
        name: str,
        operator: Operator,
        inputs: Sequence[Operand | None],
        outputs: Sequence[str],
        stage: Stage | None,
        location: Location | None,
    ) -> Resumable[None]:
        for operand in inputs:
            if isinstance(operand, str):
                yield from self.tensor(operand, location)
        operator = operator.seeded(self.settler.seed, name)
        declared = self._top_level.get(outputs[0]) or self._local.get(outputs[0])
        dtype = declared.fields.dtype if declared else None
        before = len(self._builder.operations)
        self._builder.add_operation(self._unique(name), operator, inputs, outputs, stage, location, dtype)
        self.expansion.add(
            operations=len(self._builder.operations) - before if isinstance(operator, Grad) else 1
        )
        for output in outputs:
            self.scheduler.defined(output)

    def _add_hidden(self, entry: Input) -> None:
        self._builder.add_input(entry.tensor)
        self.inputs[entry.tensor.name] = entry

    def copy(self, source: Operand, target: str, location: Location | None) -> Resumable[None]:
        return self.add_operation(target, OPERATORS["identity"](), [source], [target], None, location)

    def alias(self, name: str, source: str, location: Location) -> None:
        self.scheduler.offer(name, Job(self.copy(source, name, location), (name,), location))

    def declare_computed(self, name: str, declared: Declared) -> None:
        declared.check_writable()
        self._computed.append((name, declared))
        self._local[name] = self._top_level.get(declared.name, declared)

    def declare_input(self, declared: Declared, names: Mapping[str, Operand]) -> None:
        """`names` are the block's. A declaration at the top level replaces a block's."""
        if declared.name in self._top_level:
            declared = self._top_level[declared.name]
        elif following := declared.fields.next:
            if not isinstance(resolved := names.get(following, following), str):
                raise declared.refusal(f"its next, '{following}', is a number and not a tensor", "next")
            declared = replace(declared, fields=declared.fields.model_copy(update={"next": resolved}))
        if declared.name in self._tensors or declared.name in self.scheduler.writers:
            raise declared.refusal("another tensor has the same name")
        self._add_input(declared)

    def _add_input(self, declared: Declared) -> None:
        try:
            settled = self.settler.settle(declared)
        except UnboundError as error:
            self._unbound[declared.name] = error.cause, error.location
            return
        with placed(declared.node), asked_by(declared.name):
            tensor = self.settler.ranged_tensor(declared, settled)
            if settled.packing:
                self.inputs |= add_packed_constant(self._builder, settled)
            else:
                (self._builder.add_constant if settled.is_constant else self._builder.add_input)(tensor)
        self.inputs[declared.name] = settled
        self._declared_inputs[declared.name] = declared
        if following := declared.fields.next:
            place = declared.node.nearest("next").location
            self._states[declared.name] = State(following, declared.fields.is_core, place)
        self.scheduler.defined(declared.name)

    def _add_weight(self, name: str) -> None:
        is_declared = name in self._top_level or name in self._unbound
        if not is_declared and (weights := self.settler.find_weights(name)):
            self._add_input(Declared(name, Declaration(), weights.node))

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._operation_names:
            self._operation_names[name] += 1
            unique = f"{name}#{self._operation_names[name]}"
        self._operation_names[unique] = 1
        return unique

    def build(
        self,
        statements: list[Job],
        training: Job | None,
        kept: Sequence[Need],
        until: Need | None,
        location: Location,
    ) -> FinishedGraph:
        """Run the top level's statements, then `training`. `kept` are outputs beside the declared ones."""

        def awaits_training(name: str) -> bool:
            return training is not None and name.startswith(TRAIN_PREFIX)

        def awaits_block(name: str) -> bool:
            return awaits_training(name) or any(prefix in self.scheduler.writers for prefix in prefixes(name))

        self.scheduler.start(statements)
        self._declare_top_level(awaits_block)
        self._ask_for([*kept, *(Need(name, declared.node.location) for name, declared in self._undecided())])
        self._declare_top_level(awaits_training)
        if training:
            self.scheduler.start([training])
            self.scheduler.run()
            self._declare_top_level(lambda name: False)
        next_values = [Need(state.next, state.location) for state in self._states.values()]
        self._ask_for([*next_values, until] if until else next_values)
        self._refuse_unfinished()
        self.refuse_untrained(self._states)
        return self._finish(kept, until, location)

    def _ask_for(self, needs: Sequence[Need]) -> None:
        self.scheduler.start([Job(self.tensor(*need)) for need in needs])
        self.scheduler.run()

    def _undecided(self) -> list[tuple[str, Declared]]:
        decided = (self.inputs, self._unbound, self.scheduler.writers)
        return [pair for pair in self._top_level.items() if not any(pair[0] in names for names in decided)]

    def _declare_top_level(self, must_wait: Callable[[str], bool]) -> None:
        for name, declared in self._undecided():
            if name not in self._tensors and not must_wait(name):
                self._add_input(declared)
        self.scheduler.run()

    def _refuse_unfinished(self) -> None:
        for need in self.scheduler.unwritten():
            if need.name not in self._unbound:
                raise SpecError(f"unknown tensor '{need.name}'{self._hint(need.name)}", need.location)
        self.scheduler.refuse_cycle()
        for name, (cause, location) in self._unbound.items():
            strays = [key for key in self.settler.bound if not self.is_known(key)]
            if misspelt := next((key for key in strays if suggestion(key, [name])), None):
                raise SpecError(f"unknown input '{misspelt}'{suggestion(misspelt, [name])}")
            # With neither a writer nor a reader, it is more likely a misspelt output than an input.
            if (
                not self.scheduler.waiting
                and name in self._top_level
                and not self._top_level[name].fields.shape
            ):
                raise SpecError(cause + suggestion(name, self.scheduler.writers), location)
        if self._unbound:
            raise UnboundError(*next(iter(self._unbound.values())))

    def _hint(self, name: str) -> str:
        if name in self.settler.params:
            return f"; the param is written ${name}"
        entries = (key for weights in self.settler.weights for key in weights.open().keys)
        return suggestion(name, {*self._tensors, *self.scheduler.writers, *self._top_level, *entries})

    def _typed_state(self, name: str) -> State:
        """A state is the reader of its next value."""
        state = self._states[name]
        return replace(state, next=self._builder.read_as(state.next, self._tensors[name].dtype, True).name)

    def _with_shared_counters(self, graph: Graph, states: dict[str, State], outputs: Sequence[str]) -> Graph:
        """An optimiser is called for each weight, but counts the steps once. The repeats leave `states`."""
        starts = {
            name: (graph.tensors[name].shape, graph.tensors[name].dtype, repr(fields.data))
            for name, state in states.items()
            if name.startswith(TRAIN_PREFIX) and not state.is_core
            if (fields := self._declared_inputs[name].fields).data is None or fields.data.fill is not None
        }
        repeats = equal_counters(graph, starts)
        for name in repeats:
            del states[name], self.inputs[name], self._declared_inputs[name]
        return without_repeats(graph, repeats, outputs)

    def _finish(self, kept: Sequence[Need], until: Need | None, location: Location) -> FinishedGraph:
        computed = [(name, each) for name, each in self._top_level.items() if name not in self.inputs]
        computed += [(name, each) for name, each in self._computed if each.name not in self._top_level]
        for name, declared in computed:
            declared.check_writable()
            # A declared shape is that of the first step.
            with asked_by(name):
                declared.check_computed(self._tensors[name], checks_shape=not self.settler.carried)
        declared_outputs = {name: declared for name, declared in computed if declared.fields.is_core}
        outputs, states = list(declared_outputs), {name: self._typed_state(name) for name in self._states}
        for need in kept:
            if need.name in states:
                states[need.name] = replace(states[need.name], is_core=True)
            elif need.name in self.inputs:
                raise SpecError(f"'{need.name}' is an input, not the result of an operator", need.location)
            else:
                outputs.append(need.name)
        if not (outputs or any(state.is_core for state in states.values())):
            cause = "the spec has no output: declare a result under 'tensors', as in 'y: {memory: core}'"
            raise SpecError(cause, location)

        fields = {name: declared.fields for name, declared in declared_outputs.items()}
        metrics = {name: each.metric for name, each in fields.items() if each.metric}
        if self.settler.validates:
            outputs, until = list(metrics), None
            states = {name: replace(state, next=name) for name, state in states.items()}
        next_values = add_next_values(self._builder, states)
        if until:
            self._add_hidden(Input(OVERRUN, False, Zeros(), until.location or location, is_hidden=True))
            next_values[OVERRUN.name] = add_overrun(self._builder, *until)
        materialized = [name for name, declared in computed if declared.fields.materialize]
        graph = self._builder.finish(outputs, materialized, next_values, OVERRUN.name if until else None)
        if self.settler.trains:
            graph = self._with_shared_counters(graph, states, outputs)
            graph = replace(graph, live_weights=frozenset(self.trainable))
        declarations = declared_outputs | self._declared_inputs
        return FinishedGraph(
            ranged=RangedGraph(graph),
            inputs=self.inputs,
            declared_inputs=self._declared_inputs,
            sized=frozenset(name for name, each in self._declared_inputs.items() if each.has_sizes),
            bound=self.settler.bound,
            states=states,
            outputs=tuple(dict.fromkeys(outputs)),
            recorded={name: each.record_interval for name, each in fields.items() if each.record},
            collected=tuple(name for name, each in fields.items() if each.collect),
            metrics=metrics,
            shown={name: declared for name, declared in declarations.items() if declared.fields.show},
        )
