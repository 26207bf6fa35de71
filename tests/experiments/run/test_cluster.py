import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from dynfuse.errors import DeviceError
from dynfuse.experiments.jobs import RunOptions
from dynfuse.experiments.run import cluster, uploads
from tests.support.commands import DOUBLE, python, report_in, write
from tests.support.kills import results_in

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
#: Workers save after each step. One dies after step 2, and the one that takes over dies after step 4.
DYING_WORKERS = """
    import os, signal
    from dynfuse.experiments.run import cluster

    def run_remotely(source, *arguments):
        from dynfuse.experiments.run import checkpointing, cluster

        courier = arguments[-1]

        def write(checkpoint, original=courier.write):
            original(checkpoint)
            if source["params"]["rate"] == 0.5 and checkpoint.run.steps in (2, 4):
                os.kill(os.getpid(), signal.SIGKILL)

        courier.write = write
        checkpointing._interval = lambda *_: 0
        checkpointing.StepCounter.next_burst = lambda *_: 1
        return cluster._run_remotely(source, *arguments)

    cluster._run_remotely = run_remotely
"""
TRAINING = """
    params: {rate: 0.1}
    steps: {epochs: 2}
    batches: {of: [x, y], size: 2, shuffle: true, validation: 0.25}
    train: {loss: loss, optimizer: adamw, lr: $rate}
    tensors:
      x: {data: {files: examples/**/*.npy}}
      y: {data: {file: labels.csv, columns: y}}
      w: {shape: [3], trainable: true, data: {random: normal}}
      loss: {metric: min}
    operators:
      - error = sum(x * w, axis=1) - y
      - loss = mean(error * error)
"""


def test_a_worker_hides_the_other_gpus_before_it_opens_a_device(monkeypatch):
    def execute(spec, options, keeper):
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


def test_a_sweep_of_training_runs_goes_on_from_the_checkpoints_of_lost_workers(cli, tmp_path):
    write("s.yaml", TRAINING)
    write("labels.csv", "name,y", *(f"number {number},{number / 8}" for number in range(8)))
    for number, example in enumerate(np.random.default_rng(0).standard_normal((8, 3), np.float32)):
        Path(f"examples/{number % 2}").mkdir(parents=True, exist_ok=True)
        np.save(f"examples/{number % 2}/{number}.npy", example)
    write("watched.py", DYING_WORKERS, WATCHED_COMMAND)
    sweep = "run s.yaml --sweep rate=0.25,0.5"
    assert cli(f"{sweep} --out here").status == 0
    command = f"watched.py {sweep} --cluster local --out spread"
    done = python(*command.split(), RAY_OVERRIDE_RESOURCES='{"CPU": 1}', HOME=str(tmp_path))
    assert (done.status, "rate=0.5 went on after step 4" in done.out) == (0, True), done
    for point in ("s/rate=0.25", "s/rate=0.5"):
        assert results_in(f"spread/{point}") == results_in(f"here/{point}")


@pytest.mark.parametrize("parcel_bytes", [1, 4, 5, 100])
def test_files_arrive_whole_however_they_fall_into_parcels(tmp_path, monkeypatch, parcel_bytes):
    monkeypatch.setattr(uploads, "_PARCEL_BYTES", parcel_bytes)
    contents = {"a": b"1234", "empty": b"", "b": b"abcdefghijk"}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    parcels = list(uploads._parcels({name: tmp_path / name for name in contents}))
    assert max(sum(len(piece) for _, piece in parcel) for parcel in parcels) <= parcel_bytes
    references = [mock.Mock(**{"future.return_value.result.return_value": parcel}) for parcel in parcels]
    uploads.download(references, tmp_path / "worker")
    assert {path.name: path.read_bytes() for path in (tmp_path / "worker").iterdir()} == contents
