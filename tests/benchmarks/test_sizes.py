"""The comparison of plans for ranges with exact ones, at a tiny size."""

from benchmarks import sizes
from benchmarks.measure.workers import GpuLock


def test_both_plans_are_checked_timed_and_profiled(tmp_path, monkeypatch):
    monkeypatch.setattr(sizes, "PEER_BACKEND", "eager")
    params, point = {"layers": 1, "heads": 2, "head_size": 8, "precision": "f32"}, {"batch": 2, "length": 19}
    trial = sizes.Trial("bert_b32", {**params, **point}, "cpu", tmp_path, tmp_path / "details.txt")
    with (tmp_path / "gpu.lock").open("a") as file:
        ours, (peer,) = (
            sizes.time_plans(trial, point, GpuLock(file)),
            sizes.time_peer(trial, [point], GpuLock(file)),
        )
    assert len(ours) == len(peer) == 2 and min(*ours, *peer) > 0
    details = trial.details.read_text()
    assert ", range" in details and ", exact" in details and "attention" in details
