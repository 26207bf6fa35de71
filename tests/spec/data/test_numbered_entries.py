"""A `*` in a key stacks the entries that have a number there."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import dynfuse
from dynfuse import SpecError

MATRICES = np.arange(12 * 6, dtype=np.float32).reshape(12, 2, 3)
ENTRIES = {f"experts.{number}.weight": each for number, each in enumerate(MATRICES)}


def read(file):
    spec = {
        "weights": {"file": str(file), "strict": True},
        "tensors": {"y": {"memory": "core"}},
        "operators": ['y = "experts.*.weight"'],
    }
    return dynfuse.run_reference(spec)["y"]


def test_they_come_in_the_order_of_their_numbers_from_all_shards(tmp_path):
    shards = {key: f"{position % 2}.safetensors" for position, key in enumerate(ENTRIES)}
    for name in set(shards.values()):
        save_file({key: each for key, each in ENTRIES.items() if shards[key] == name}, tmp_path / name)
    (index := tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_array_equal(read(index), MATRICES)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"experts.13.weight": MATRICES[0]}, "does not use 'experts.13.weight'"),
        ({"experts.3.weight": MATRICES[0, :1]}, "'experts.3.weight' and 'experts.0.weight' .* differ"),
    ],
)
def test_an_entry_that_does_not_fit_is_named(changes, cause, tmp_path):
    save_file(ENTRIES | changes, tmp_path / "model.safetensors")
    with pytest.raises(SpecError, match=cause):
        read(tmp_path / "model.safetensors")
