"""The caller's arrays, and the spec's data for the tensors that the caller leaves unbound."""

from collections.abc import Mapping

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.runtime import DeviceArray
from dynfuse.spec import Spec
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.spec.data.sources import Held
from dynfuse.spec.validation import unknown

Arrays = Mapping[str, Array | DeviceArray]


def read_arrays(given: Mapping[str, object]) -> dict[str, Array | DeviceArray]:
    """Anything that NumPy can make an array of will do. Nothing is copied or converted yet."""
    arrays = {}
    for name, value in given.items():
        try:
            arrays[str(name)] = array = value if isinstance(value, DeviceArray) else np.asarray(value)
            dtype_of(array.dtype)
        except (SpecError, TypeError, ValueError, RuntimeError) as error:
            raise SpecError(
                f"tensor '{name}' cannot be bound to this {type(value).__name__}: {error}"
            ) from None
    return arrays


def on_host(arrays: Arrays) -> dict[str, Array]:
    return {name: array.get() if isinstance(array, DeviceArray) else array for name, array in arrays.items()}


def fit_inputs(spec: Spec, arrays: Arrays) -> dict[str, Array | DeviceArray]:
    """Host arrays in their tensors' dtypes and row-major order. Device arrays are used as they are."""
    fitted = dict(arrays)
    for name, array in arrays.items():
        if name not in spec.inputs or spec.inputs[name].is_constant:
            raise SpecError(unknown("input", name, spec.graph.inputs))
        if not isinstance(array, DeviceArray):
            fitted[name] = Held(array).load(spec.inputs[name].tensor)
    return fitted


def load_inputs(spec: Spec, arrays: Arrays | None = None) -> dict[str, Array | DeviceArray]:
    """Every input: from `arrays`, or else from its data."""
    fitted = fit_inputs(spec, arrays or {})
    return {name: fitted[name] if name in fitted else spec.load(name) for name in spec.graph.inputs}


def load_constants(spec: Spec) -> dict[str, Array]:
    return {name: spec.load(name) for name in spec.graph.constants}
