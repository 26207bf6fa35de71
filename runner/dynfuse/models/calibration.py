"""Makes rounded weights fit the activations that they will meet.

A few columns of a product's input are far larger than the rest, and errors in their weights do most harm.
So the model first reads a little text, and each product of weights with offsets is then rewritten:

    linear(x, quantized(w))  ->  linear(x * factors, quantized(w / factors, importance))

This follows "AWQ: Activation-aware Weight Quantization" (Lin and others, 2023), with one fixed exponent.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import safetensors.numpy

from dynfuse.errors import Location, SpecError
from dynfuse.graph import Graph, Operation
from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ir.expr import Tensor
from dynfuse.models.checkpoint import Checkpoint
from dynfuse.models.pages import PAGE
from dynfuse.ops.arithmetic import Div, Mul
from dynfuse.ops.products import GatherLinear, Linear
from dynfuse.ops.quantization import Quantized
from dynfuse.ops.reductions import SumSquare
from dynfuse.ops.sources import Cast
from dynfuse.pipeline.engine import Engine
from dynfuse.pipeline.fingerprint import fingerprint
from dynfuse.runtime import DiskCache
from dynfuse.runtime.compilation import source_digest
from dynfuse.spec import Spec
from dynfuse.spec.data.sources import Held
from dynfuse.spec.resolve.inputs import Input
from dynfuse.transforms.editor import Editor

#: A paragraph on each line, from Lewis Carroll's "Alice's Adventures in Wonderland" (1865, public domain).
_TEXT = Path(__file__).with_name("calibration.txt")
#: There are several short sequences, because a first token has activations that no other has.
_SEQUENCES, _SEQUENCE_PAGES = 8, 4
#: The params of the step that reads them.
STEP_PARAMS = {"length": PAGE, "context": _SEQUENCE_PAGES * PAGE, "pool": _SEQUENCES * _SEQUENCE_PAGES}
STEP_ROWS = _SEQUENCES * _SEQUENCE_PAGES

#: A column's weights grow by this power of its activations' size.
_EXPONENT = 0.35
#: Of those sizes, against their geometric mean. Another text may use a column that this one leaves idle.
_LEAST_SIZE, _GREATEST_SIZE = 0.3, 1e5
_MOST_CACHED_BYTES = 256 << 20


class Calibration:
    """Rewrites the steps of one model. `energies` has the sum of squares of each column, by product."""

    def __init__(self, energies: Mapping[str, Array]) -> None:
        # Plans share a constant only if they have the very same array.
        self._arrays = {name: _factors_and_importance(each) for name, each in energies.items()}
        self._rewritten = cache(self._rewrite)

    @classmethod
    def measured(cls, step: Spec, checkpoint: Checkpoint, engine: Engine) -> "Calibration":
        """`step` has the `STEP_PARAMS`. Its weights are rounded too, so they fit wherever the model's do."""
        inputs, device, target = _inputs(checkpoint), engine.device, engine.target
        scope = source_digest.COMPILER.digest, device.name, fingerprint(target, step.graph)
        disk = DiskCache("calibrations", *scope, most_bytes=_MOST_CACHED_BYTES)
        key = fingerprint(inputs["tokens"].tolist(), _constants_hashes(step))
        if entry := disk.read(key):
            return cls(safetensors.numpy.load(entry))
        # An engine of its own is not tuned, and frees its weights afterwards.
        energies = _measure(step, inputs, Engine(device, target.name, launcher=engine.launcher.name))
        disk.write(key, safetensors.numpy.save(energies))
        return cls(energies)

    @classmethod
    def even(cls, step: Spec) -> "Calibration":
        """It gives the same kernels as a measured one, for a model that is planned but never run."""
        graph = step.graph
        return cls({_name(each): np.ones(graph.tensors[x].shape[-1]) for x, each in _products(graph).items()})

    def applied(self, step: Spec) -> Spec:
        ranged, constants = self._rewritten(step.ranged)
        return replace(step, ranged=ranged, inputs={**step.inputs, **constants})

    def _rewrite(self, ranged: RangedGraph) -> tuple[RangedGraph, dict[str, Input]]:
        graph, constants = ranged.graph, dict[str, Input]()
        by_input, roundings = _products(graph), _roundings(graph)
        for x, products in by_input.items():
            dtypes = {"factors": graph.tensors[x].dtype, "importance": DType.F32}
            for (role, dtype), array in zip(dtypes.items(), self._arrays[_name(products)], strict=True):
                tensor = Tensor(f"{_name(products)}/{role}", array.shape, dtype)
                constants[tensor.name] = Input(tensor, True, Held(array), Location(), is_hidden=True)
        tensors = {**graph.tensors, **{name: each.tensor for name, each in constants.items()}}
        editor = Editor(replace(graph, tensors=tensors, constants=(*graph.constants, *constants)))
        for x, products in by_input.items():
            factors, importance = (f"{_name(products)}/{role}" for role in ("factors", "importance"))
            scaling = editor.derive(products[0], "input", Mul(), x, factors)
            for product in products:
                rounding = roundings[product.reads[1]]
                scaled = editor.prepare(rounding, "scaled", Div(), rounding.inputs[0], factors)
                rounded = editor.prepare(rounding, "rounded", rounding.operator, *scaled, importance)
                calibrated = replace(product, inputs=(*scaling.outputs, *rounded, *product.inputs[2:]))
                editor.substitute(product, [scaling, calibrated] if product is products[0] else [calibrated])
        return RangedGraph(editor.finish()), constants


def can_be_calibrated(step: Spec) -> bool:
    return bool(_products(step.ranged.graph))


def _roundings(graph: Graph) -> dict[str, Operation]:
    """Those that have offsets and no importance yet, by their results."""
    return {
        each.outputs[0]: each
        for each in graph.operations
        if isinstance(each.operator, Quantized)
        and each.operator.offsets
        and each.operator.bits < 16
        and len(each.inputs) == 1
    }


def _products(graph: Graph) -> dict[str, list[Operation]]:
    """By their input. Siblings get the same factors, so that they still share it."""
    roundings, found = _roundings(graph), defaultdict(list)
    for each in Editor(graph).run_stage:
        if isinstance(each.operator, Linear | GatherLinear) and each.inputs[1] in roundings:
            x = graph.tensors[each.reads[0]]
            # Where each expert has an input of its own, a column means something else to each.
            if isinstance(each.operator, Linear) or x.shape[-2:-1] == (1,):
                found[x.name].append(each)
    return found


def _name(siblings: list[Operation]) -> str:
    return siblings[0].outputs[0]


def _inputs(checkpoint: Checkpoint) -> dict[str, Array]:
    paragraphs = _TEXT.read_text(encoding="utf-8").splitlines()
    tokens = np.array([np.resize(checkpoint.encode(each), _SEQUENCE_PAGES * PAGE) for each in paragraphs])
    pages = np.arange(STEP_ROWS, dtype=np.int32).reshape(_SEQUENCES, -1)
    return {
        "tokens": tokens.reshape(STEP_ROWS, PAGE).astype(np.int64),
        "starts": np.arange(STEP_ROWS, dtype=np.int64) % _SEQUENCE_PAGES * PAGE,
        "pages": pages.repeat(_SEQUENCE_PAGES, 0),
        "last": np.full(STEP_ROWS, PAGE - 1, np.int64),
    }


def _constants_hashes(step: Spec) -> list[str]:
    storages = {name: step.source(name).storage for name in step.graph.constants}
    files = list(dict.fromkeys(filter(None, storages.values())))
    with ThreadPoolExecutor() as pool:
        hashes = dict(zip(files, pool.map(lambda file: file.sha256, files), strict=True))
    return [
        f"{hashes[file]} {getattr(step.source(name), 'key', '')}"
        if file
        else hashlib.sha256(step.load(name).tobytes()).hexdigest()
        for name, file in storages.items()
    ]


def _measure(step: Spec, inputs: Mapping[str, Array], engine: Engine) -> dict[str, Array]:
    graph, editor = step.graph, Editor(step.graph)
    operations, outputs = list[Operation](), dict[str, str]()
    for x, products in _products(graph).items():
        wide = editor.derive(products[0], "wide", Cast(to=DType.F32), x)
        leading = tuple(range(len(editor.tensor(x).shape) - 1))
        energy = editor.derive(products[0], "energy", SumSquare(axis=leading), *wide.outputs)
        operations += wide, energy
        outputs[_name(products)] = energy.outputs[0]
    graph = replace(
        graph,
        tensors={
            **graph.tensors,
            **{name: editor.tensor(name) for each in operations for name in each.outputs},
        },
        operations=(*graph.operations, *operations),
        outputs=(*graph.states.values(), *outputs.values()),
    )
    stepper = engine.stepper()
    stepper.start(
        replace(step.with_graph(graph), outputs=tuple(outputs.values())),
        {name: array for name, array in inputs.items() if name in graph.inputs},
    )
    stepper.run(1)
    results = stepper.results()
    energies = {name: np.asarray(results[output]) for name, output in outputs.items()}
    for name, each in energies.items():
        if not np.isfinite(each).all():
            advice = "; f16 may be too narrow for this model, so try bf16" * (
                step.params["precision"] == "f16"
            )
            raise SpecError(
                f"the weights can't be calibrated, since the input of '{name}' is not finite{advice}"
            )
    return energies


def _factors_and_importance(energies: Array) -> tuple[Array, Array]:
    sizes = np.sqrt(energies.astype(np.float64))
    typical = np.exp(np.log(sizes[sizes > 0]).mean()) if sizes.any() else 1
    sizes = np.clip(sizes / typical, _LEAST_SIZE, _GREATEST_SIZE)
    factors = sizes**-_EXPONENT
    return factors, np.square(sizes * factors)
