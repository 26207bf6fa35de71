"""Times networks that went through torch.onnx and the importer beside the specs written for them."""

import io
import statistics
import warnings
from collections.abc import Iterator
from typing import TextIO

import numpy as np
import onnx
import torch

from benchmarks import peers
from benchmarks.data import Sample, check, draw
from benchmarks.measure import Entry
from dynfuse.graph.model import Stage
from dynfuse.ir.dtypes import Array, DType
from dynfuse.onnx_import.importer import import_model
from dynfuse.plan import Planner
from dynfuse.plan.model import Choice, Origin
from dynfuse.runtime import ConstantStore, Workload
from dynfuse.spec import Definition, read_document
from dynfuse.tuning import search

NETWORKS = ("resnet50_b64", "bert_b32")
#: The imported network's time over the written one's.
GOAL = 1.1


def export(sample: Sample) -> tuple[onnx.ModelProto, Array]:
    """The network as models usually come, in f32 and NCHW with a symbolic batch; and the input for it."""
    model, (x,) = sample.model(torch.float32).cpu(), sample.inputs
    if x.ndim == 4:
        model.params["layout"], x = "nchw", x.permute(0, 3, 1, 2)
    x, exported = x.cpu().contiguous(), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (x[:1].float(),),
            exported,  # type: ignore[arg-type]
            input_names=["x"],
            dynamic_axes={"x": {0: "batch"}},
            opset_version=14,
            dynamo=False,
        )
    return onnx.load_from_string(exported.getvalue()), x.numpy()


def compare(entry: Entry, tunes: bool, log: TextIO) -> Iterator[str]:
    """Both forms have the same weights, and are checked against PyTorch.

    A saved tuning holds only the written form's kernels, so both are searched afresh or neither is tuned.
    """
    device = entry.device
    sample = draw(entry.row, entry.spec, "cuda" if device.type == "gpu" else "cpu")
    wanted, (model, x) = sample.wanted(), export(sample)
    spec = Definition(read_document(import_model(model, DType.F16).spec()), {"batch": len(x)}).resolve()
    target = entry.planner.plan().target
    forms = {
        "written": (
            entry.planner,
            sample.array,
            {name: sample.array(name) for name in entry.spec.graph.inputs},
        ),
        "imported": (Planner(spec.graph, target), spec.load, {"x": x.astype(np.float16)}),
    }
    for label in ("default", "tuned") if tunes else ("default",):
        times, counts = {}, {}
        for form, (planner, load, inputs) in forms.items():
            constants = ConstantStore(device, load)
            found = search(planner, device, constants, inputs, {}) if label == "tuned" else {}
            plan = planner.plan(
                {key: Choice(each.best.configuration, Origin.TUNED) for key, each in found.items()}
            )
            binding = Workload(device, plan, constants).bind(inputs)
            binding.launch()
            [result] = binding.outputs().values()
            check(result, wanted)
            times[form] = statistics.median(binding.time_runs(peers.SAMPLES, peers.BATCH))
            kernels, profile = plan.stage_kernels(Stage.RUN), binding.profile()
            counts[form] = len(kernels)
            print(f"\n{entry.row.name}, {form}, {label}", file=log)
            for kernel in kernels:
                print(f"{profile[kernel.name]:8.1f}  {kernel.schedule}  {kernel.name}", file=log)
        measured = ", ".join(f"{form} {times[form]:.1f} us in {counts[form]} kernels" for form in forms)
        ratio = times["imported"] / times["written"]
        yield f"{entry.row.name}, {label}: {measured}; ratio {ratio:.3f}, goal at most {GOAL}"
