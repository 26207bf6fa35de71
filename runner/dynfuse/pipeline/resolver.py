"""Resolves a spec once for each set of arrays that it is run on."""

import threading
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial

from cachetools import LRUCache

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType
from dynfuse.pipeline.arrays import Arrays
from dynfuse.pipeline.static_inputs import Known, ValueNeededError
from dynfuse.spec import Definition, Spec, UnboundError
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.spec.data.sources import Held, Promised, Random, Source
from dynfuse.spec.resolve.states import Step

#: The specs of so many shapes are kept.
RESOLVED_SHAPES = 256


class Resolver:
    """Thread-safe. `files` override tensors' data, with paths relative to the working directory."""

    def __init__(
        self,
        definition: Definition,
        constants: Mapping[str, Array] | None = None,
        files: Mapping[str, str] | None = None,
    ) -> None:
        self.definition = definition
        self._constants = constants or {}
        self._fixed: dict[str, Source] = {
            **{name: definition.file_source(name, file) for name, file in (files or {}).items()},
            **{name: Held(array) for name, array in self._constants.items()},
        }
        self._static = frozenset[str]()
        self._specs = LRUCache[Hashable, Spec](RESOLVED_SHAPES)
        # Two, so that a thread whose shapes are known never waits for one that resolves.
        self._lock, self._resolving = threading.Lock(), threading.Lock()

    def resolve(self, arrays: Arrays | None = None, step: Step | None = None) -> Spec:
        """The same object for arrays of the same names, shapes and dtypes, and the same static values."""
        arrays = arrays or {}
        if step:
            return self.resolve_promised(_promised(arrays), step, arrays)
        signature = frozenset((name, array.shape, array.dtype) for name, array in arrays.items())
        return self._for_values(
            signature, arrays, lambda known: self._resolve({**_promised(arrays), **known}, DType.F32)
        )

    def resolve_promised(self, promised: Mapping[str, Promised], step: Step, arrays: Arrays) -> Spec:
        """For a loop whose arrays are replaced. The same object for equal arguments."""
        signature = repr((sorted(promised.items()), step))
        return self._for_values(
            signature, arrays, lambda known: self._resolve({**promised, **known}, DType.F32, step=step)
        )

    def _for_values(
        self, signature: Hashable, arrays: Arrays, resolve: Callable[[Mapping[str, Known]], Spec]
    ) -> Spec:
        """Which of the arrays are static is learnt as the definition asks for them."""
        while True:
            known = {name: Known.of(arrays[name]) for name in self._static if name in arrays}
            try:
                return self._kept((signature, *known.items()), partial(resolve, known))
            except ValueNeededError as error:
                if error.name in known or error.name not in arrays:
                    raise
                self._static |= {error.name}

    def _kept(self, signature: Hashable, resolve: Callable[[], Spec]) -> Spec:
        if spec := self._recalled(signature):
            return spec
        with self._resolving:
            # Another thread may have resolved it while this one waited.
            spec = self._recalled(signature) or resolve()
            with self._lock:
                self._specs[signature] = spec
        return spec

    def _recalled(self, signature: Hashable) -> Spec | None:
        with self._lock:
            return self._specs.get(signature)

    def resolve_early(self) -> Spec | None:
        """None if the graph depends on arrays that are still to come. It is checked as far as it can be."""
        try:
            return self._kept((frozenset(),), lambda: self._resolve({}, None, early=True))
        except UnboundError:
            pass
        # If only dtypes are open, a fault that every kind of dtype meets alike is a fault of the spec.
        # Only the text is kept: an error's traceback would hold the caller's pipeline in a cycle.
        refusals = set()
        for dtype in (DType.F32, DType.I32, DType.BOOL):
            try:
                self._resolve({}, dtype, early=True)
            except UnboundError:
                break
            except SpecError as error:
                refusals.add(str(error))
                if dtype is DType.BOOL and len(refusals) == 1:
                    raise
            else:
                break
        return None

    def _resolve(
        self,
        promised: Mapping[str, Source],
        assumed_dtype: DType | None,
        early: bool = False,
        step: Step | None = None,
    ) -> Spec:
        spec = self.definition.resolve({**self._fixed, **promised}, assumed_dtype, early=early, step=step)
        for name in spec.ranged.graph.constants:
            if name in promised:
                raise SpecError(f"'{name}' is a constant, so it is bound once: pass it in constants=")
        for name in spec.ranged.graph.inputs:
            if name in self._constants:
                raise SpecError(
                    f"'{name}' is not a constant: declare it 'constant: true', or bind it as an input"
                )
        if step is None:
            refuse_random_leftovers(spec, promised)
        return spec


def _promised(arrays: Arrays) -> dict[str, Promised]:
    return {name: Promised(array.shape, dtype_of(array.dtype)) for name, array in arrays.items()}


def refuse_random_leftovers(spec: Spec, bound: Collection[str]) -> None:
    """Beside real inputs, random data is a forgotten input rather than a wish."""
    for name in spec.ranged.graph.inputs if bound else ():
        if isinstance(spec.inputs[name].source, Random) and name not in spec.states:
            cause = f"the input '{name}' is not bound; its random data is used only when no input is bound"
            raise SpecError(cause, spec.inputs[name].location)
