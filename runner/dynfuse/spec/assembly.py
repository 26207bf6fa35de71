"""The graph under construction: its names, its declarations, and the jobs that are still to add to it."""

from collections import Counter
from collections.abc import Sequence

from dynfuse.errors import Location, SpecError, suggestion
from dynfuse.graph import GraphBuilder
from dynfuse.graph.model import Graph, Stage
from dynfuse.ir.expr import Tensor
from dynfuse.ops import OPERATORS, Operator
from dynfuse.spec.limits import Expansion
from dynfuse.spec.models import Declaration
from dynfuse.spec.params import placed
from dynfuse.spec.scheduler import Job, Need, Scheduler, Steps, prefixes
from dynfuse.spec.tensors import Declared, Input, Inputs, UnboundError

#: A tensor's name in the graph, or a number.
Operand = str | int | float | bool


class Assembly:
    def __init__(self, inputs: Inputs, declared: dict[str, Declared]) -> None:
        self.scheduler = Scheduler(self._add_weight)
        self.inputs: dict[str, Input] = {}
        self._settler = inputs
        self._builder = GraphBuilder()
        self._tensors = self._builder.tensors
        self._top_level = declared
        #: Declarations of tensors that operators write, with the names that those have in the graph.
        self._computed: list[tuple[str, Declared]] = []
        self._unbound: dict[str, UnboundError] = {}
        self._operation_names: Counter[str] = Counter()
        self.expansion = Expansion()

    def is_known(self, name: str) -> bool:
        places = (self._tensors, self.scheduler.writers, self._top_level, self._unbound)
        return any(name in place for place in places) or self._settler.find_weights(name) is not None

    def tensor(self, name: str, location: Location | None) -> Steps[Tensor]:
        if name not in self._tensors:
            yield Need(name, location)
        return self._tensors[name]

    def add_operation(
        self,
        name: str,
        operator: Operator,
        inputs: Sequence[Operand],
        outputs: Sequence[str],
        stage: Stage | None,
        location: Location | None,
    ) -> Steps[None]:
        for operand in inputs:
            if isinstance(operand, str):
                yield from self.tensor(operand, location)
        self.expansion.add(operations=1)
        self._builder.add_operation(self._unique(name), operator, inputs, outputs, stage, location)
        for output in outputs:
            self.scheduler.defined(output)

    def copy(self, source: Operand, target: str, location: Location | None) -> Steps[None]:
        return self.add_operation(target, OPERATORS["identity"](), [source], [target], None, location)

    def alias(self, name: str, source: str, location: Location) -> None:
        self.scheduler.offer(name, Job(self.copy(source, name, location), (name,), location))

    def declare_computed(self, name: str, declared: Declared) -> None:
        declared.check_writable()
        self._computed.append((name, declared))

    def declare_input(self, declared: Declared) -> None:
        """A declaration at the top level replaces a block's."""
        declared = self._top_level.get(declared.name, declared)
        if declared.name in self._tensors or declared.name in self.scheduler.writers:
            raise declared.refusal("another tensor has the same name")
        self._add_input(declared)

    def _add_input(self, declared: Declared) -> None:
        try:
            settled = self._settler.settle(declared)
        except UnboundError as error:
            self._unbound[declared.name] = error
            return
        with placed(declared.node):
            (self._builder.add_constant if settled.is_constant else self._builder.add_input)(settled.tensor)
        self.inputs[declared.name] = settled
        self.scheduler.defined(declared.name)

    def _add_weight(self, name: str) -> None:
        is_declared = name in self._top_level or name in self._unbound
        if not is_declared and (weights := self._settler.find_weights(name)):
            self._add_input(Declared(name, Declaration(), weights.node))

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._operation_names:
            self._operation_names[name] += 1
            unique = f"{name}#{self._operation_names[name]}"
        self._operation_names[unique] = 1
        return unique

    def build(self, statements: list[Job], kept: Sequence[Need], location: Location) -> Graph:
        """Run the top level's statements. `kept` are outputs beside the declared ones."""
        self.scheduler.start(statements)
        self._declare_top_level(wait_for_blocks=True)
        self.scheduler.run()
        asked = [*kept, *(Need(name, declared.node.location) for name, declared in self._undecided())]
        self.scheduler.start([Job(self.tensor(*need)) for need in asked])
        self.scheduler.run()
        self._declare_top_level(wait_for_blocks=False)
        self.scheduler.run()
        self._refuse_unfinished()
        return self._finish(kept, location)

    def _undecided(self) -> list[tuple[str, Declared]]:
        decided = (self.inputs, self._unbound, self.scheduler.writers)
        return [pair for pair in self._top_level.items() if not any(pair[0] in names for names in decided)]

    def _declare_top_level(self, *, wait_for_blocks: bool) -> None:
        writers = self.scheduler.writers
        for name, declared in self._undecided():
            may_be_local = any(prefix in writers for prefix in prefixes(name))
            if name not in self._tensors and not (wait_for_blocks and may_be_local):
                self._add_input(declared)

    def _refuse_unfinished(self) -> None:
        for need in self.scheduler.unwritten():
            if need.name not in self._unbound:
                raise SpecError(f"unknown tensor '{need.name}'{self._hint(need.name)}", need.location)
        if cycle := self.scheduler.cycle():
            raise cycle
        for name, error in self._unbound.items():
            strays = [key for key in self._settler.bound if not self.is_known(key)]
            if misspelt := next((key for key in strays if suggestion(key, [name])), None):
                raise SpecError(f"unknown input '{misspelt}'{suggestion(misspelt, [name])}")
            # With neither a writer nor a reader, it is more likely a misspelt output than an input.
            if (
                not self.scheduler.waiting
                and name in self._top_level
                and not self._top_level[name].fields.shape
            ):
                raise SpecError(error.cause + suggestion(name, self.scheduler.writers), error.location)
        if self._unbound:
            raise next(iter(self._unbound.values()))

    def _hint(self, name: str) -> str:
        if name in self._settler.params:
            return f"; the param is written ${name}"
        entries = (key for weights in self._settler.weights for key in weights.open().keys)
        return suggestion(name, {*self._tensors, *self.scheduler.writers, *self._top_level, *entries})

    def _finish(self, kept: Sequence[Need], location: Location) -> Graph:
        top_level = [
            (name, declared) for name, declared in self._top_level.items() if name not in self.inputs
        ]
        local = [
            (name, declared) for name, declared in self._computed if declared.name not in self._top_level
        ]
        outputs, materialized = [], set()
        for name, declared in top_level + local:
            declared.check_writable()
            declared.check_computed(self._tensors[name])
            if declared.fields.is_core:
                outputs.append(name)
            if declared.fields.materialize:
                materialized.add(name)
        for need in kept:
            if need.name in self.inputs:
                raise SpecError(f"'{need.name}' is an input, not the result of an operator", need.location)
            outputs.append(need.name)
        if not outputs:
            cause = "the spec has no output: declare a result under 'tensors', as in 'y: {memory: core}'"
            raise SpecError(cause, location)
        return self._builder.finish(outputs, materialized)
