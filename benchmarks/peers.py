"""Times the peers: PyTorch on a GPU, and NumPy or ONNX Runtime on a CPU."""

import io
import statistics
import time
import warnings
from collections.abc import Callable, Mapping

import numpy as np
import torch

from benchmarks.data import Sample
from dynfuse.ir.dtypes import Array

SAMPLES = 7
BATCH = 20


def median_us(run: Callable[[], object], wait: Callable[[], object] = lambda: None) -> float:
    """The host clock over runs back to back and one wait, after a warm-up, as `Binding.time_runs` does it."""

    def sample(runs: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(runs):
            run()
        wait()
        return (time.perf_counter() - start) / runs * 1e6

    sample(1)
    batch = max(1, min(BATCH, int(100_000 / sample(1))))
    sample(batch)
    return statistics.median(sample(batch) for _ in range(SAMPLES))


def configure_torch() -> None:
    import torch._inductor.config

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    torch._inductor.config.freezing = True


def time_torch(sample: Sample, compiled: bool) -> dict[str, float]:
    """Microseconds by peer: eager, torch.compile if asked, and on a GPU each with CUDA graphs too."""
    modes: dict[str, str | None] = {"eager": None}
    if compiled:
        modes["compile"] = "default"
        if sample.row.autotune:
            modes["max-autotune"] = "max-autotune-no-cudagraphs"
    times: dict[str, float] = {}
    for name, mode in modes.items():
        model: Callable[..., torch.Tensor] = sample.model()
        if mode:
            torch.compiler.reset()
            model = torch.compile(model, mode=mode, fullgraph=True, dynamic=False)
        times |= _time_model(name, model, sample.inputs)
    return times


def _time_model(
    name: str, model: Callable[..., torch.Tensor], inputs: list[torch.Tensor]
) -> dict[str, float]:
    if not inputs[0].is_cuda:
        return {name: median_us(lambda: model(*inputs))}
    times = {name: median_us(lambda: model(*inputs), torch.cuda.synchronize)}
    # Captured by hand, a graph reads its inputs in place; torch.compile's own graphs would copy them.
    stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with torch.cuda.stream(stream):
        model(*inputs)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        model(*inputs)
    return times | {f"{name} + graphs": median_us(graph.replay, torch.cuda.synchronize)}


def cpu_peer(sample: Sample, threads: int) -> tuple[str, Callable[[], Array]]:
    """The name of a CPU row's peer, and a call that gives its result."""
    if function := _NUMPY.get(sample.row.definition):
        arrays = {name: sample.array(name) for name in sample.tensors}
        return "NumPy", lambda: function(arrays)
    return "ONNX Runtime", _onnx_runtime(sample, threads)


def _numpy_chain(t: Mapping[str, Array]) -> Array:
    return np.asarray(np.floor((t["a"] + t["b"]) / t["c"]) * t["a"])


def _numpy_softmax(t: Mapping[str, Array]) -> Array:
    scores = t["x"] * 0.125 + t["m"]
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _numpy_add_layernorm(t: Mapping[str, Array]) -> Array:
    total = t["x"] + t["r"]
    centred = total - total.mean(axis=-1, keepdims=True)
    return np.asarray(
        centred / np.sqrt(np.square(centred).mean(axis=-1, keepdims=True) + 1e-5) * t["g"] + t["b"]
    )


_NUMPY = {"chain": _numpy_chain, "softmax": _numpy_softmax, "add_layernorm": _numpy_add_layernorm}


def _onnx_runtime(sample: Sample, threads: int) -> Callable[[], Array]:
    import onnxruntime  # type: ignore[import-untyped]

    # ONNX's convolutions are NCHW, so the peer is given its image that way and pays for no transpose.
    model, image = sample.model(), sample.inputs[0].permute(0, 3, 1, 2).contiguous()
    model.params["layout"] = "nchw"
    exported = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (image,), exported, input_names=["image"], dynamo=False)  # type: ignore[arg-type]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    feed = {"image": image.numpy()}
    return lambda: session.run(None, feed)[0]
