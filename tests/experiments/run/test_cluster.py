import inspect
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from dynfuse.errors import DeviceError
from dynfuse.experiments.jobs import RunOptions
from dynfuse.experiments.run import cluster
from tests.support.commands import DOUBLE, python, report_in, write

ray = pytest.importorskip("ray")


def test_a_local_cluster_never_starts_the_server_that_asks_for_cloud_metadata(cli, monkeypatch):
    """Ray is not started here. If this fails with another version, find the new way in before running it."""
    from ray._private.node import Node

    starts = [
        name
        for name, code in vars(Node).items()
        if inspect.isfunction(code) and "services.start_api_server(" in inspect.getsource(code)
    ]
    assert starts == ["start_api_server"]
    seen = []

    def init(*arguments, **settings):
        seen.append((isinstance(Node.start_api_server, mock.Mock), os.environ["RAY_USAGE_STATS_ENABLED"]))
        raise RuntimeError("not started")

    monkeypatch.setattr(ray, "init", init)
    assert cli("run --cluster local", write("s.yaml", DOUBLE)).status == 3
    assert seen == [(True, "0")]


def test_a_worker_hides_the_other_gpus_before_it_opens_a_device(monkeypatch):
    def execute(spec, options):
        raise DeviceError(f"{os.environ['GPU_DEVICE_ORDINAL']} {os.environ['ZE_AFFINITY_MASK']}")

    context = SimpleNamespace(get_accelerator_ids=lambda: {"GPU": ["3"]})
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(cluster, "execute", execute)
    spec = {"tensors": {"x": {"data": {"values": [1]}}, "y": {}}, "operators": ["y = x"]}
    with mock.patch.dict(os.environ):
        assert cluster._run_remotely(spec, RunOptions()).cause == "3 3"


def test_a_cluster_of_two_workers_gives_the_same_bits(cli, tmp_path):
    write(
        "specs/s.yaml",
        DOUBLE.replace("{random: normal}", "{file: x.npy}"),
        "sweep: {factor: [1, 2, 3, 4, 5, 6]}",
    )
    write("specs/typo.yaml", DOUBLE.replace("relu", "rellu"))
    write(
        "specs/wrong.yaml",
        "tensors: {x: {data: {file: x.npy}}, y: {}}",
        "operators: [y = -x]",
        "expect: {tensors: {y: {file: x.npy}}}",
    )
    np.save("specs/x.npy", np.float32([1, -2, 3]))
    command = "-m dynfuse.cli run specs --cluster local --out spread"
    done = python(*command.split(), RAY_OVERRIDE_RESOURCES='{"CPU": 2}', HOME=str(tmp_path))
    assert (done.status, "6 passed, 1 error, 1 failed" in done.out) == (2, True), done
    assert "typo.yaml:7:9" in done.err
    workers = {
        report_in(path.parent)["environment"]["worker"] for path in Path("spread").rglob("report.json")
    }
    assert len(workers) == 2
    cli("run specs --out here")
    assert cli("compare here spread --rtol 0 --atol 0").status == 0
    assert cli("run spread/s/factor=2/spec.lock.yaml --json").json["warnings"] == []
    assert "7 runs had finished already" in cli("run specs --out spread --resume").out
