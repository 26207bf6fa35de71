"""From a graph to a plan."""

import hashlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from dynfuse.fusion.groups import Group, constant_tensors
from dynfuse.fusion.passes import fuse_graph
from dynfuse.fusion.reasons import Reason
from dynfuse.graph.model import Graph, Stage
from dynfuse.ir.bounded import OpenSizeError, asked_by
from dynfuse.ir.expr import Tensor
from dynfuse.kernels.blueprint import Blueprint
from dynfuse.kernels.code import FAULT_FLAGS, Configuration, KernelCode, Role
from dynfuse.plan.describe import arithmetic, bytes_moved, operator_names
from dynfuse.plan.live_weights import EarlyWork, made_of_weights, worth_packing
from dynfuse.plan.memory import assign_memory
from dynfuse.plan.model import Buffer, Choice, Kernel, Lifetime, Origin, Plan, Variant
from dynfuse.plan.offsets import SharedOffsets
from dynfuse.plan.order import in_order
from dynfuse.target import Target


@dataclass
class _Draft:
    """A plan's kernels so far, and what is known of their arguments."""

    tensors: dict[str, Tensor]
    early_work: EarlyWork
    #: The packed copies of live weights, by what they hold. A layer that is called again finds its own here.
    live_packs: dict[Hashable, Tensor] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)
    state: set[str] = field(default_factory=set)
    content_keys: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def declare(self, tensor: Tensor, name: str) -> Tensor:
        """Add one of a kernel's own tensors, under a name that nothing else has."""
        while name in self.tensors:
            name += "'"
        self.tensors[name] = replace(tensor, name=name)
        return self.tensors[name]

    def declare_own(self, code: KernelCode, kernel: str, flags: Tensor | None = None) -> dict[str, Tensor]:
        """Its scratch memory, counters and flags, by their names in its source. The `flags` may exist."""
        own = {}
        for tensor, role in code.arguments.items():
            if role is not Role.TENSOR:
                shared = flags if role is Role.FAULT_FLAGS else None
                own[tensor.name] = declared = shared or self.declare(tensor, f"{kernel}#{tensor.name}")
                self.state.update([] if role is Role.SCRATCH else [declared.name])
        return own


class Planner:
    """Fuses once, and then makes a plan for any choice of configurations."""

    def __init__(self, graph: Graph, target: Target, fuse: bool = True, tf32: bool = False) -> None:
        self._graph, self._target, self._tf32 = graph, target, tf32
        fused = fuse_graph(graph, target, fuse, tf32)
        known = _constants(graph, fused)
        offsets = SharedOffsets(fused, lambda group: Blueprint(group, target, known, tf32).code_hash)
        self._groups = offsets.preparation + [offsets.shared.get(group, group) for group in fused]
        self._constants = _constants(graph, self._groups)
        self._live = made_of_weights(self._groups, graph.live_weights, self._constants)
        self._order = {each.name: position for position, each in enumerate(graph.operations)}
        self._labels = {each.name: f"{each.name} ({each.operator.name})" for each in graph.operations}
        self._shared: dict[str, Blueprint] = {}
        self._blueprints = {group: self._shared_blueprint(group) for group in self._groups}
        #: The key of each group's kernel, by the group as fusion made it.
        self.fused_keys = {group: self._blueprints[offsets.shared.get(group, group)].key for group in fused}
        self._code: dict[Hashable, KernelCode | None] = {}

    def plan(self, choices: Mapping[str, Choice] | None = None) -> Plan:
        """`choices` are by `Kernel.key`; other kernels get their default."""
        graph = self._graph
        core = {name: graph.tensors[name] for name in (*graph.inputs, *graph.constants, *graph.outputs)}
        tensors = core | {tensor.name: tensor for group in self._groups for tensor in group.tensors}
        draft = _Draft(tensors, EarlyWork(graph.live_weights, self._constants, self._target))
        for stage in Stage:
            for group in self._groups:
                if group.stage is stage and not draft.early_work.take(group):
                    self._add(draft, group, self._blueprints[group], choices or {})
        others, draft.kernels = draft.kernels, []
        for group in draft.early_work.launches(others):
            self._add(draft, group, self._shared_blueprint(group), choices or {})
        draft.kernels += others
        kernels = tuple(_numbered(in_order(draft.kernels)))
        buffers = assign_memory(graph, kernels, draft.tensors, draft.state, draft.content_keys)
        warnings = tuple(dict.fromkeys(draft.warnings))
        states = _in_place(graph, buffers), graph.states, graph.guard
        return Plan(self._target, kernels, buffers, graph.outputs, warnings, *states)

    @property
    def blueprints(self) -> dict[str, Blueprint]:
        """By key: those of the groups in order, and then those that packed operands in its plans so far."""
        return {blueprint.key: blueprint for blueprint in self._shared.values()}

    def blueprint(self, group: Group) -> Blueprint:
        read = {load.tensor.name for load in group.loads if group.stage is Stage.RUN}
        packable = frozenset(read & self._constants | worth_packing(group, self._live, self._target))
        own_tf32 = (self._graph.tf32[each.name] for each in group.operations if each.name in self._graph.tf32)
        # Fusion lets an f32 product reduce only where it may use tf32.
        return Blueprint(group, self._target, packable, next(own_tf32, self._tf32) or group.reduces_result)

    def _shared_blueprint(self, group: Group) -> Blueprint:
        """Identical layers get the same one, and so are written once."""
        blueprint = self.blueprint(group)
        return self._shared.setdefault(blueprint.code_hash, blueprint)

    def _add(self, draft: _Draft, group: Group, blueprint: Blueprint, choices: Mapping[str, Choice]) -> None:
        # A tensor that a loop adds for itself, such as its guard, means nothing to the user.
        names = (each.tensor.made_for or each.tensor.name for each in reversed(group.stores))
        name = min(names, key=lambda each: "#" in each)
        with asked_by(*operator_names(group, self._order)):
            default = Choice(blueprint.candidates[0], Origin.DEFAULT)
            choice = choices.get(blueprint.key, default)
            code = self._written(blueprint, choice.configuration)
        if code is None:
            draft.warnings.append(
                f"the {choice.origin} configuration of kernel '{name}' is stale; using the default"
            )
            return self._add(draft, group, blueprint, {**choices, blueprint.key: default})

        actual = dict(zip(blueprint.names, group.tensors, strict=True))
        actual |= (own := draft.declare_own(code, name))
        for pack in code.packs:
            actual[pack.stores[0].tensor.name] = self._add_packing(draft, pack, actual, choices)

        arguments = tuple(actual[tensor.name].name for tensor in code.arguments)
        results = tuple(dict.fromkeys(store.tensor.name for store in group.stores))
        if group.stage is Stage.PREPARE:
            sources = [draft.content_keys.get(load.tensor.name, load.tensor) for load in group.loads]
            for position, result in enumerate(results):
                identity = repr((code.source, sources, position))
                draft.content_keys[result] = hashlib.sha256(identity.encode()).hexdigest()
        operators, is_default = operator_names(group, self._order), choice.origin is Origin.DEFAULT
        # Fusion knows nothing of packed constants or shared offsets.
        prepared = filter(draft.content_keys.__contains__, arguments if group.stage is Stage.RUN else ())
        boundaries = {**dict.fromkeys(prepared, Reason.PREPARED), **group.boundaries}
        draft.kernels.append(
            Kernel(
                name=name,
                stage=group.stage,
                operators=operators,
                schedule=code.schedule,
                boundaries={
                    each: boundaries[each] for each in arguments if each in boundaries and each not in results
                },
                source=code.source,
                tensors={
                    each.name: actual[each.name].name for each in code.arguments if each.name not in own
                },
                labels=tuple(self._labels[each] for each in operators),
                launches=code.launches,
                arguments=arguments,
                results=results,
                scratch=tuple(tensor.name for tensor in own.values()),
                fault_buffer=own[FAULT_FLAGS].name if code.faults else None,
                faults=tuple(f"{message} (in '{name}')" for message in code.faults),
                bytes_moved=bytes_moved(group, code),
                flops=group.flops - code.saved_flops,
                key=blueprint.key,
                choice=choice,
                candidates=blueprint.candidates,
                arithmetic=arithmetic(group, code.schedule, self._target),
                work_varies=bool(group.anchor and group.anchor.work_varies),
                makes_weights=any(self._is_weight(draft, each) for each in results),
                sizes=code.sizes,
                variants=tuple(self._variants(draft, blueprint, name, actual)) if is_default else (),
            )
        )

    def _variants(
        self, draft: _Draft, blueprint: Blueprint, name: str, actual: Mapping[str, Tensor]
    ) -> Iterator[Variant]:
        """They share the default's tensors, packed constants and fault flags, but not its other memory."""
        default = self._written(blueprint, blueprint.candidates[0])
        for configuration, spans in blueprint.variants:
            code = self._written(blueprint, configuration)
            if code and default and _shared_parts(code) == _shared_parts(default):
                own = draft.declare_own(code, name, actual.get(FAULT_FLAGS))
                yield Variant(
                    spans=spans,
                    choice=Choice(configuration, Origin.DEFAULT),
                    schedule=code.schedule,
                    source=code.source,
                    launches=code.launches,
                    arguments=tuple(
                        (own.get(each.name) or actual[each.name]).name for each in code.arguments
                    ),
                    scratch=tuple(tensor.name for tensor in own.values()),
                    sizes=code.sizes,
                )

    def _is_weight(self, draft: _Draft, name: str) -> bool:
        return name in self._live or any(pack.name == name for pack in draft.live_packs.values())

    def _add_packing(
        self, draft: _Draft, pack: Group, actual: Mapping[str, Tensor], choices: Mapping[str, Choice]
    ) -> Tensor:
        """Returns the packed tensor. `actual` has the plan's tensors by their names in `pack`."""
        packed, source = pack.stores[0].tensor, actual[pack.loads[0].tensor.name]
        packing = pack.renamed(lambda tensor: actual.get(tensor.name, tensor))
        contents = tuple(store.value for store in packing.stores), packed.shape, packed.dtype
        if contents in draft.live_packs:
            return draft.live_packs[contents]
        packed = draft.declare(packed, f"{source.name}#packed")
        packing = replace(packing, stores=tuple(replace(store, tensor=packed) for store in packing.stores))
        if any(load.tensor.name in self._live for load in packing.loads):
            packing, draft.live_packs[contents] = replace(packing, stage=Stage.RUN), packed
        elif source.name in draft.content_keys:
            packing = replace(packing, boundaries={source.name: Reason.PACKING})
        if not draft.early_work.take(packing):
            self._add(draft, packing, self._shared_blueprint(packing), choices)
        return packed

    def _written(self, blueprint: Blueprint, configuration: Configuration) -> KernelCode | None:
        entry = blueprint.key, frozenset(configuration.items())
        if entry not in self._code:
            try:
                self._code[entry] = blueprint.write(configuration)
            except OpenSizeError:
                if configuration == blueprint.candidates[0]:
                    raise
                self._code[entry] = None  # The default has settled the ranges, and this doesn't serve them.
        return self._code[entry]


def _shared_parts(code: KernelCode) -> object:
    tensors = {tensor for tensor, role in code.arguments.items() if role is Role.TENSOR}
    return tensors, code.faults, [[store.value for store in pack.stores] for pack in code.packs]


def _constants(graph: Graph, groups: list[Group]) -> frozenset[str]:
    return frozenset(tensor.name for tensor in constant_tensors(graph, groups))


def _in_place(graph: Graph, buffers: Mapping[str, Buffer]) -> dict[str, str]:
    """The invariant: no kernel takes a state once one has begun to overwrite it."""

    def may_share(old: Buffer, new: Buffer) -> bool:
        is_alike = (old.tensor.shape, old.tensor.dtype) == (new.tensor.shape, new.tensor.dtype)
        is_dead = new.span is not None and (old.span is None or old.span[1] < new.span[0])
        return is_alike and is_dead and new.lifetime is Lifetime.OUTPUT

    return {new: old for old, new in graph.states.items() if may_share(buffers[old], buffers[new])}


def _numbered(kernels: list[Kernel]) -> Iterator[Kernel]:
    """An operator that takes several kernels would give them all one name."""
    taken: set[str] = set()
    for kernel in kernels:
        name, count = kernel.name, 1
        while name in taken:
            count += 1
            name = f"{kernel.name} ({count})"
        taken.add(name)
        yield replace(kernel, name=name)
