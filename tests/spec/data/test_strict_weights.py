import numpy as np
import pytest

from dynfuse.spec.data.sources import Held
from tests.support.commands import write
from tests.support.specs import load, refusal, values, with_operators


@pytest.fixture(autouse=True)
def weights(in_a_scratch_folder):
    np.savez("w.npz", scale=np.float32(2), **{"norm.shift": np.float32(1)})


def strict(formula, tensors=None, **fields):
    return with_operators(formula, weights={"file": "w.npz", "strict": True, **fields}, tensors=tensors or {})


def test_an_unused_entry_is_named_unless_it_is_ignored():
    assert "does not use 'norm.shift' of 'w.npz'" in refusal(strict("y = x * scale")).cause
    assert "'norm.shift'" in refusal(strict("y = x * scale", ignore=["norm", "NORM.*"])).cause
    assert values(strict("y = x * scale", ignore="*.shift")) == {"y": [2, 4, 6]}
    assert values(strict('y = x * scale + "norm.shift"')) == {"y": [3, 5, 7]}


def test_many_unused_entries_are_counted():
    np.savez("w.npz", **{f"w{n}": np.float32(n) for n in range(9)})
    assert "'w1', 'w2', 'w3', 'w4', 'w5' and 3 more" in refusal(strict("y = w0")).cause


def test_an_entry_is_used_if_an_operator_reads_it_under_any_name():
    assert "'norm.shift'" in refusal(strict("y = scale", {"norm.shift": {}})).cause
    assert "'scale'" in refusal(strict('y = scale + "norm.shift"', {"scale": {"data": {"values": 5}}})).cause
    renamed = {"shift": {"data": {"file": "w.npz", "key": "norm.shift"}}}
    assert values(strict("y = scale + shift", renamed)) == {"y": 3}
    assert load(strict('y = scale + "norm.shift"'), bound={"scale": Held(np.array(7.0))}).load("scale") == 7


def test_the_weights_of_an_include_are_checked_if_any_of_them_is_used():
    write("library.yaml", "weights: {file: w.npz, strict: true}", "operators: [z = -scale]")
    spec = with_operators("y = z", include="library.yaml")
    assert "'norm.shift'" in refusal(spec).cause
    np.savez("own.npz", scale=np.float32(3))
    assert values(spec | {"weights": "own.npz"}) == {"y": -3}


def test_a_lock_repeats_a_run_whose_weight_was_replaced(cli):
    np.save("other.npy", np.float32(7))
    write(
        "s.yaml",
        "weights: {file: w.npz, strict: true, ignore: norm.*}",
        "tensors: {y: {}}",
        "operators: [y = -scale]",
    )
    for spec in ("s.yaml --input scale=other.npy", "o/spec.lock.yaml"):
        assert cli(f"run {spec} --repeat 1 --out o").status == 0
        assert np.load("o/outputs.npz")["y"] == -7
