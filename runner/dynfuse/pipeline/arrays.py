"""The caller's arrays, and the spec's data for the tensors that the caller leaves unbound."""

from collections.abc import Mapping

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.runtime import DeviceArray, dlpack
from dynfuse.spec import Spec
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.spec.data.sources import Held
from dynfuse.spec.validation import unknown

Arrays = Mapping[str, Array | DeviceArray]


def read_arrays(given: Mapping[str, object]) -> dict[str, Array | DeviceArray]:
    """Anything with `__dlpack__` or that NumPy can take will do. Nothing is copied or converted yet."""
    arrays = {}
    for name, value in given.items():
        try:
            arrays[str(name)] = array = _as_array(value)
            dtype_of(array.dtype)
        except (SpecError, TypeError, ValueError, RuntimeError, BufferError) as error:
            raise SpecError(
                f"tensor '{name}' cannot be bound to this {type(value).__name__}: {error}"
            ) from None
    return arrays


def _as_array(value: object) -> Array | DeviceArray:
    if isinstance(value, np.ndarray | DeviceArray) or not hasattr(value, "__dlpack__"):
        return value if isinstance(value, DeviceArray) else np.asarray(value)
    try:
        array = dlpack.from_dlpack(value)
    except (BufferError, TypeError, ValueError):
        # Such as a sharded JAX array, or one on another maker's GPU, which can still copy itself.
        if not hasattr(value, "__array__"):
            raise
        return np.asarray(value)
    return array.view() if array.device[0] is dlpack.DeviceType.CPU else array


def on_host(arrays: Arrays) -> dict[str, Array]:
    return {name: array.get() if isinstance(array, DeviceArray) else array for name, array in arrays.items()}


def fit_inputs(spec: Spec, arrays: Arrays) -> dict[str, Array | DeviceArray]:
    """Host arrays in their tensors' dtypes and row-major order. Device arrays that fit stay as they are."""
    fitted = dict(arrays)
    for name, array in arrays.items():
        if name not in spec.inputs or spec.inputs[name].is_constant:
            raise SpecError(unknown("input", name, spec.graph.inputs))
        tensor = spec.inputs[name].tensor
        if isinstance(array, dlpack.DLPackArray) and array.dtype != tensor.dtype.numpy:
            array = array.get()
        if not isinstance(array, DeviceArray):
            fitted[name] = Held(array).load(tensor)
    return fitted


def load_inputs(spec: Spec, arrays: Arrays | None = None) -> dict[str, Array | DeviceArray]:
    """Every input: from `arrays`, or else from its data."""
    fitted = fit_inputs(spec, arrays or {})
    return {name: fitted[name] if name in fitted else spec.load(name) for name in spec.graph.inputs}


def load_constants(spec: Spec) -> dict[str, Array]:
    return {name: spec.load(name) for name in spec.graph.constants}
