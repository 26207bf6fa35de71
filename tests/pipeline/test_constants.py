"""Constants that only the prepare stage reads: loaded one at a time, freed, and loaded again if need be."""

import os
import weakref

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

import dynfuse
from dynfuse.graph import Stage
from dynfuse.pipeline import constant_loader, plan_without_device
from dynfuse.runtime import ConstantStore, Workload, open_device
from dynfuse.runtime.opencl.launcher import OpenClLauncher
from tests.support.kernels import spec_of

WIDTH = 64


def test_the_device_and_the_host_hold_one_weight_at_a_time(monkeypatch):
    layers, weight_bytes = 8, WIDTH * WIDTH * 4
    spec = spec_of(
        f"h0: f32[32, {WIDTH}]; " + "; ".join(f"const w{n}: f32[{WIDTH}, {WIDTH}]" for n in range(layers)),
        *(f"h{n + 1} = linear(h{n}, softmax(w{n}, axis=0))" for n in range(layers)),
        f"y = -h{layers}",
    )
    device, allocate = open_device("cpu"), OpenClLauncher.allocate
    plan = plan_without_device(spec, device.target())
    assert len(plan.stage_kernels(Stage.PREPARE)) == 2 * layers, "a softmax and a packing for each"
    allocated, loaded = [], []

    def load(name):
        assert not any(each() is not None for each in loaded)
        loaded.append(weakref.ref(array := spec.load(name)))
        return array

    monkeypatch.setattr(
        OpenClLauncher, "allocate", lambda *given: allocated.append(given[1]) or allocate(*given)
    )
    store = ConstantStore(device, load)
    workload = Workload(device, plan, store)
    assert (len(loaded), len(store.constants), len(store.prepared)) == (layers, 0, layers)
    assert sum(allocated) == (layers + 2) * weight_bytes
    assert sum(plan.slots[Stage.PREPARE]) == 2 * weight_bytes
    assert plan.core_bytes == 2 * 32 * WIDTH * 4
    assert not any(Workload(device, workload.plan, store).prepare_times.values())
    assert len(loaded) == layers


def test_a_plan_starts_from_what_another_has_kept():
    declarations = f"x: f32[{WIDTH}, {WIDTH}]; const w: f32[{WIDTH}, {WIDTH}]"
    specs = [
        spec_of(declarations, "t = softmax(w)", use) for use in ("y = x + t", "y = x + cumsum(t, axis=0)")
    ]
    device, loads = open_device("cpu"), []
    store = ConstantStore(device, lambda name: loads.append(name) or specs[0].load(name))
    workloads = [Workload(device, plan_without_device(spec, device.target()), store) for spec in specs]
    assert (loads, workloads[1].prepare_times["t"]) == (["w"], 0)
    bindings = [workload.bind({"x": np.zeros((WIDTH, WIDTH), np.float32)}) for workload in workloads]
    for binding in bindings:
        binding.launch()
    assert_allclose(bindings[1].outputs()["y"], bindings[0].outputs()["y"].cumsum(axis=0), rtol=1e-5)


def first_rows(folder, **fields):
    """Each number of rows makes something else of `w`, so none can use what another has prepared."""
    save_file({"w": np.linspace(-2, 2, 32).reshape(4, 8).astype(bfloat16)}, folder / "w.safetensors")
    data = {"file": str(folder / "w.safetensors")}
    tensors = {
        "x": {"shape": ["$rows", 8], "dtype": "f16"},
        "w": {"shape": [4, 8], "dtype": "f16", "constant": True, "data": data} | fields,
        "y": {"memory": "core"},
    }
    formula = "y = x + exp(w[:$rows], stage=prepare)"
    return {"params": {"rows": None}, "tensors": tensors, "operators": [formula]}


def ones(rows):
    return {"x": np.ones((rows, 8), np.float16)}


@pytest.mark.parametrize("source", ["converted", "random", "given"])
def test_a_freed_constant_is_loaded_again(source, tmp_path, monkeypatch):
    monkeypatch.setattr(constant_loader, "_KEPT_BYTES", 0)
    spec = first_rows(tmp_path, **{"data": {"random": "normal"}} if source == "random" else {})
    given = {"w": np.eye(4, 8)} if source == "given" else {}
    wanted = {rows: dynfuse.run_reference(spec, ones(rows), constants=given)["y"] for rows in (2, 3)}
    pipeline = dynfuse.compile(spec, device="cpu", constants=given)
    for rows in wanted:
        assert_allclose(pipeline.run(ones(rows))["y"], wanted[rows], rtol=2e-3)
        for array in given.values():
            array[:] = 9


def test_a_deleted_file_is_missed_only_by_a_new_shape_of_a_large_model(tmp_path, monkeypatch):
    spec = first_rows(tmp_path)
    small = dynfuse.compile(spec, device="cpu")
    before = small.run(ones(3))["y"]
    monkeypatch.setattr(constant_loader, "_KEPT_BYTES", 0)
    large = dynfuse.compile(spec, device="cpu")
    large.run(ones(3))
    (tmp_path / "w.safetensors").unlink()
    assert (small.run(ones(2))["y"] == before[:2]).all()
    with pytest.raises(
        dynfuse.SpecError, match=r"'w' must be read again .* its file must stay.* No such file"
    ):
        large.run(ones(2))
    assert (large.run(ones(3))["y"] == before).all()


def test_shapes_never_mix_two_versions_of_a_file(tmp_path, monkeypatch):
    spec = first_rows(tmp_path)
    small = dynfuse.compile(spec, device="cpu")
    before = small.run(ones(3))["y"]
    monkeypatch.setattr(constant_loader, "_KEPT_BYTES", 0)
    large = dynfuse.compile(spec, device="cpu")
    large.run(ones(3))
    save_file({"w": np.zeros((4, 8), bfloat16)}, tmp_path / "w.safetensors")
    os.utime(tmp_path / "w.safetensors", (1, 1))
    assert (small.run(ones(2))["y"] == before[:2]).all()
    with pytest.raises(dynfuse.SpecError, match=r"'w' must be read again .* its file has changed"):
        large.run(ones(2))
    assert (large.run(ones(3))["y"] == before).all()
