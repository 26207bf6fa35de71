"""Resolves a spec once for each set of arrays that it is run on."""

import threading
from collections.abc import Collection, Hashable, Mapping

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array, DType
from dynfuse.pipeline.arrays import Arrays
from dynfuse.spec import Definition, Spec, UnboundError
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.spec.data.sources import Held, Promised, Random, Source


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
        self._specs: dict[Hashable, Spec] = {}
        self._lock = threading.Lock()

    def resolve(self, arrays: Arrays | None = None) -> Spec:
        """The same object for arrays of the same names, shapes and dtypes."""
        arrays = arrays or {}
        signature = frozenset((name, array.shape, array.dtype) for name, array in arrays.items())
        if signature not in self._specs:
            promised = {name: Promised(array.shape, dtype_of(array.dtype)) for name, array in arrays.items()}
            with self._lock:
                if signature not in self._specs:
                    self._specs[signature] = self._resolve(promised, DType.F32)
        return self._specs[signature]

    def resolve_early(self) -> Spec | None:
        """None if the graph depends on arrays that are still to come. It is checked as far as it can be."""
        try:
            return self._specs.setdefault(frozenset(), self._resolve({}, None, early=True))
        except UnboundError:
            pass
        # If only dtypes are open, a fault that every kind of dtype meets alike is a fault of the spec.
        refusals = []
        for dtype in (DType.F32, DType.I32, DType.BOOL):
            try:
                self._resolve({}, dtype, early=True)
            except SpecError as error:
                refusals.append(error)
            else:
                return None
        if isinstance(refusals[0], UnboundError) or len({str(error) for error in refusals}) > 1:
            return None
        raise refusals[0]

    def _resolve(
        self, promised: Mapping[str, Source], assumed_dtype: DType | None, early: bool = False
    ) -> Spec:
        spec = self.definition.resolve({**self._fixed, **promised}, assumed_dtype, early=early)
        for name in spec.graph.constants:
            if name in promised:
                raise SpecError(f"'{name}' is a constant, so it is bound once: pass it in constants=")
        for name in spec.graph.inputs:
            if name in self._constants:
                raise SpecError(
                    f"'{name}' is not a constant: declare it 'constant: true', or bind it as an input"
                )
        _refuse_random_leftovers(spec, promised)
        return spec


def _refuse_random_leftovers(spec: Spec, bound: Collection[str]) -> None:
    """Beside real inputs, random data is a forgotten input rather than a wish."""
    for name in spec.graph.inputs if bound else ():
        if isinstance(spec.inputs[name].source, Random):
            cause = f"the input '{name}' is not bound; its random data is used only when no input is bound"
            raise SpecError(cause, spec.inputs[name].location)
