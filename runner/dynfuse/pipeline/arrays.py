"""The caller's arrays, and the spec's data for the tensors that the caller leaves unbound."""

from collections.abc import Callable, Mapping

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.pipeline.static_inputs import is_compiled_for
from dynfuse.runtime import DeviceArray, OpenClArray, dlpack
from dynfuse.runtime.launcher import Launcher, LauncherName
from dynfuse.spec import Spec
from dynfuse.spec.data.conversion import dtype_of
from dynfuse.spec.data.sources import Held
from dynfuse.spec.language.validation import unknown
from dynfuse.spec.resolve.inputs import Input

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
    if isinstance(value, OpenClArray):
        return value
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    try:
        array = value if isinstance(value, dlpack.DLPackArray) else dlpack.from_dlpack(value)
    except (BufferError, TypeError, ValueError):
        # Such as a sharded JAX array, or one on another maker's GPU, which can still copy itself.
        if not hasattr(value, "__array__"):
            raise
        copied = np.asarray(value).view()
        copied.flags.writeable = False  # Results that were written there would never reach the caller.
        return copied
    return array.view() if array.device[0] is dlpack.DeviceType.CPU else array


def on_host(arrays: Arrays) -> dict[str, Array]:
    return {name: array.get() if isinstance(array, DeviceArray) else array for name, array in arrays.items()}


def snapshot(arrays: Arrays) -> dict[str, Array | DeviceArray]:
    """Host arrays are copied, so that the caller may change them. Device arrays stay where they are."""
    return {name: np.array(each) if isinstance(each, np.ndarray) else each for name, each in arrays.items()}


def exported(results: Callable[[bool], Arrays], launcher: Launcher, on_device: bool) -> Arrays:
    """What `run` returns. DLPack has no form for OpenCL's memory, so there its arrays are the host's."""
    if on_device and launcher.name is not LauncherName.CUDA:
        return {name: dlpack.on_host(array) for name, array in on_host(results(False)).items()}
    return results(on_device)


def fit_inputs(spec: Spec, arrays: Arrays) -> dict[str, Array | DeviceArray]:
    """Host arrays in their tensors' dtypes, and row-major. Device arrays that fit stay as they are."""
    for name in spec.static_inputs.keys() & arrays.keys():
        if not is_compiled_for(spec, name, arrays[name]):
            value = spec.static_inputs[name].tolist()
            raise SpecError(f"this binding is compiled for {name} = {value}; bind again for another value")
    fitted = without_static(spec, arrays)
    for name, array in list(fitted.items()):
        tensor = bindable_input(spec, name).tensor
        if isinstance(array, dlpack.DLPackArray) and array.dtype != tensor.dtype.numpy:
            array = array.get()
        if not isinstance(array, DeviceArray):
            fitted[name] = Held(array).load(tensor)
    return fitted


def without_static(spec: Spec, arrays: Arrays) -> dict[str, Array | DeviceArray]:
    return {name: array for name, array in arrays.items() if name not in spec.static_inputs}


def data_sets(spec: Spec, arrays: Arrays) -> dict[str, Array]:
    return on_host({name: arrays[name] for name in spec.data_sets if name in arrays})


def without_data_sets(spec: Spec, arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if name not in spec.data_sets}


def bindable_input(spec: Spec, name: str) -> Input:
    entry = spec.inputs.get(name)
    if entry is None or entry.is_constant or entry.is_hidden:
        raise SpecError(
            unknown("input", name, [each for each in spec.graph.inputs if not spec.inputs[each].is_hidden])
        )
    if name in spec.states and not spec.states[name].is_core:
        raise SpecError(f"tensor '{name}': it is an auxiliary state, so it cannot be bound", entry.location)
    return entry


def load_inputs(spec: Spec, arrays: Arrays | None = None) -> dict[str, Array | DeviceArray]:
    """Every input: from `arrays`, or else from its data. Of a data set, it is the first batch."""
    sets = data_sets(spec, arrays or {})
    fitted = fit_inputs(spec, without_data_sets(spec, arrays or {}))
    fitted |= {name: spec.inputs[name].first_batch(Held(array)) for name, array in sets.items()}
    return {name: fitted[name] if name in fitted else spec.load(name) for name in spec.graph.inputs}


def load_constants(spec: Spec) -> dict[str, Array]:
    return {name: spec.load(name) for name in spec.graph.constants}
