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


#: The command line, noting the programs that it starts. Ray's API server is noted but never started, since it
#: would ask for cloud metadata. If a new version of Ray moves it, find its new place before running this.
WATCHED_COMMAND = """
    import os, sys
    from dynfuse.cli.app import main

    def watch(event, arguments):
        if event == "subprocess.Popen":
            names = [os.path.basename(word) for word in arguments[1]]
            with open("started.txt", "a") as log:
                print(*names, f"statistics={os.environ.get('RAY_USAGE_STATS_ENABLED')}", file=log)
            if "dashboard.py" in names:
                raise RuntimeError("the API server is not started")

    sys.addaudithook(watch)
    sys.exit(main(sys.argv[1:]))
"""


def test_a_worker_hides_the_other_gpus_before_it_opens_a_device(monkeypatch):
    def execute(spec, options):
        raise DeviceError(f"{os.environ['GPU_DEVICE_ORDINAL']} {os.environ['ZE_AFFINITY_MASK']}")

    context = SimpleNamespace(get_accelerator_ids=lambda: {"GPU": ["3"]})
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    monkeypatch.setattr(cluster, "execute", execute)
    spec = {"tensors": {"x": {"data": {"values": [1]}}, "y": {}}, "operators": ["y = x"]}
    with mock.patch.dict(os.environ):
        assert cluster._run_remotely(spec, RunOptions()).cause == "3 3"


def test_a_local_cluster_has_no_api_server_and_its_two_workers_give_the_same_bits(cli, tmp_path):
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
    assert Path(ray.__file__).with_name("dashboard").joinpath("dashboard.py").exists()
    write("watched.py", WATCHED_COMMAND)
    command = "watched.py run specs --cluster local --out spread"
    done = python(*command.split(), RAY_OVERRIDE_RESOURCES='{"CPU": 2}', HOME=str(tmp_path))
    assert (done.status, "6 passed, 1 error, 1 failed" in done.out) == (2, True), done
    assert "typo.yaml:7:9" in done.err and "ERROR" not in done.err
    started = set(Path("started.txt").read_text().split())
    assert {"raylet", "statistics=0"} <= started and "dashboard.py" not in started
    workers = {
        report_in(path.parent)["environment"]["worker"] for path in Path("spread").rglob("report.json")
    }
    assert len(workers) == 2
    cli("run specs --out here")
    assert cli("compare here spread --rtol 0 --atol 0").status == 0
    assert cli("run spread/s/factor=2/spec.lock.yaml --json").json["warnings"] == []
    assert "7 runs had finished already" in cli("run specs --out spread --resume").out
