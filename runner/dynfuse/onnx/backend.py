"""ONNX's standard interface to a runtime."""

import itertools
import threading
from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from dynfuse import runtime
from dynfuse.errors import DynfuseError, SpecError, check_argument
from dynfuse.ir.dtypes import Array
from dynfuse.onnx_import.element_types import as_declared, read_dtype, widened_if_narrow
from dynfuse.onnx_import.importer import Assumptions, Imported, import_model, input_names
from dynfuse.onnx_import.refusals import UnsupportedError
from dynfuse.ops.rules import require
from dynfuse.pipeline import api
from dynfuse.spec.data.conversion import convert
from dynfuse.spec.language.validation import unknown
from dynfuse.tracing.folding import LARGEST_FOLDED


class PreparedModel(base.BackendRep):
    """Compiles once for each set of shapes, and for each value of an input that a shape depends on."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = model, options
        self._names = input_names(model)
        self._specialised: set[str] = set()
        self._pipelines: dict[Hashable, api.Pipeline] = {}
        self._aliases: dict[str, str] = {}
        #: The input that chooses random numbers, if the model draws any, and the runs so far.
        self._random_counter: str | None = None
        self._runs = itertools.count()
        self._lock = threading.Lock()
        #: None if it must be imported anew for each set of shapes.
        self._general: api.Pipeline | None = None
        try:
            self._general = self._compile(import_model(model))
        except UnsupportedError as error:
            if any(finding.wanted is None for finding in error.findings):
                raise

    def run(self, inputs: Any, **unused: Any) -> tuple[Any, ...]:
        """`inputs` are a list in the model's order, or a mapping. The outputs can be indexed by name too."""
        arrays = self._read(inputs)
        with self._lock:
            pipeline = self._general or self._special(arrays)
            fed = {name: array for name, array in arrays.items() if name not in self._specialised}
            if self._random_counter:
                fed[self._random_counter] = np.array(next(self._runs), np.int64)
        results = pipeline.run(fed)
        results = {self._aliases.get(name, name): array for name, array in results.items()}
        outputs = self._model.graph.output
        declared = (as_declared(results[each.name], each.type.tensor_type.elem_type) for each in outputs)
        return base.namedtupledict("Outputs", [each.name for each in outputs])(*declared)

    def _read(self, inputs: Any) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            require(
                len(listed) == len(self._names), f"expected the inputs {self._names}, but got {len(listed)}"
            )
            inputs = dict(zip(self._names, listed, strict=True))
        for name in inputs:
            require(name in self._names, unknown("input", name, self._names))
        for name in self._names:
            require(name in inputs, f"the input '{name}' is not given")
        return {
            name: widened_if_narrow(onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x)
            for name, x in inputs.items()
        }

    def _special(self, arrays: Mapping[str, Array]) -> api.Pipeline:
        dtypes = {each.name: each.type.tensor_type.elem_type for each in self._model.graph.input}
        shapes = {name: arrays[name].shape for name in self._names}
        while True:
            values = {
                name: convert(arrays[name], read_dtype(dtypes[name])).copy()
                for name in sorted(self._specialised)
            }
            key = (*shapes.values(), *((name, value.tobytes()) for name, value in values.items()))
            if key in self._pipelines:
                return self._pipelines[key]
            try:
                imported = import_model(self._model, assumed=Assumptions(shapes=shapes, values=values))
                self._pipelines[key] = self._compile(imported)
            except UnsupportedError as error:
                wanted = {name for finding in error.findings for name in finding.wanted or ()}
                if wanted <= self._specialised or any(arrays[name].size > LARGEST_FOLDED for name in wanted):
                    raise
                self._specialised |= wanted

    def _compile(self, imported: Imported) -> api.Pipeline:
        self._aliases.update(imported.aliases)
        self._random_counter = self._random_counter or imported.random_counter
        return api.compile(imported.spec(), **self._options)


class Backend(base.Backend):
    """`device` is ONNX's `CPU` or `CUDA`, which means any GPU, or anything that `dynfuse.compile` takes."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """`target`, `fuse` and `tune` go to `dynfuse.compile`. ONNX's test runner passes others."""
        check_argument("model", model, onnx.ModelProto, "an onnx.ModelProto")
        known: dict[str, Any] = {key: options[key] for key in ("target", "fuse", "tune") if key in options}
        return PreparedModel(model, {"device": _device(device), **known})

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **unused: Any) -> bool:
        check_argument("model", model, onnx.ModelProto, "an onnx.ModelProto")
        try:
            import_model(model)
        except UnsupportedError as error:
            return all(finding.wanted is not None for finding in error.findings)
        except SpecError:
            return False
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """In the newest opset, or in `opset_version`."""
        check_argument("node", node, onnx.NodeProto, "an onnx.NodeProto")
        check_argument("inputs", inputs, Iterable, "a list or a mapping of arrays")
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        helper, arrays = onnx.helper, {name: np.asarray(x) for name, x in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", options.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        selector = _device(device)
        try:
            runtime.open_device(selector)
        except DynfuseError:
            return False
        return True


def _device(name: str) -> str:
    check_argument("device", name, str | Integral | None, "text or an index")
    return {"CPU": "cpu", "CUDA": "gpu", "CPU:0": "cpu", "CUDA:0": "gpu"}.get(name, name)
