import numpy as np
import pytest

from benchmarks.rows.table import GROUPS, ROWS, SPECS, select
from benchmarks.rows.training import TRAINING_ROWS
from dynfuse.errors import SpecError
from dynfuse.reference import evaluate

SMALL = {"batch": 1, "size": 32, "rows": 5, "m": 8, "n": 24, "k": 40, "length": 9, "layers": 2, "heads": 2}
SMALL_EVERYDAY = SMALL | {"size": 6, "channels": 64, "columns": 300, "key_heads": 1}
WRITTEN = [row for row in ROWS.values() if row.group not in ("imported", "generation")]


def sample_and_reference(row):
    pytest.importorskip("torch")
    from benchmarks.rows import samples

    sample = samples.draw(row, row.load(SMALL_EVERYDAY if row.group == "everyday" else SMALL), "cpu")
    return sample, evaluate(sample.spec.graph, {tensor: sample.array(tensor) for tensor in sample.tensors})


def test_every_spec_is_a_row_that_loads():
    training = {SPECS / "training/layers.yaml", *(row.path for row in TRAINING_ROWS.values())}
    assert {row.path() for row in WRITTEN} | training == set(SPECS.rglob("*.yaml"))
    assert all(row.load().graph.outputs for row in WRITTEN)
    kinds = {group: len({row.kind for row in select([group])}) for group in GROUPS}
    assert kinds.pop("8bit") >= 2
    assert kinds == {"main": 16, "variants": 10, "imported": 8, "everyday": 12, "generation": 5, "cpu": 6}
    with pytest.raises(SpecError, match="did you mean 'softmax'"):
        select(["softmx"])


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("resnet50_b64", 25_557_032),
        ("resnet18_b1", 11_689_512),
        ("mobilenetv2_b64", 3_504_872),
        ("bert_b32", 85_054_464),
    ],
)
def test_models_have_their_published_number_of_parameters(name, published):
    graph = ROWS[name].load().graph
    learned = [tensor for tensor in graph.constants if not tensor.endswith(("/average", "/variance"))]
    assert sum(graph.tensors[tensor].size for tensor in learned) == published


@pytest.mark.parametrize(
    "name",
    [
        row.name
        for row in WRITTEN
        if row.name not in ("resnet50_b1", "mobilenetv2_b1", "bert_b1", "resnet18_b16")
    ],
)
def test_peers_compute_what_the_specs_say(name):
    sample, reference = sample_and_reference(ROWS[name])
    assert sample.check(reference) < 0.2
    if sample.row.group == "cpu":
        pytest.importorskip("onnxruntime")
        from benchmarks.measure.peers import cpu_peer

        assert sample.check(dict.fromkeys(reference, cpu_peer(sample, 1)[1]())) < 0.2


@pytest.mark.parametrize(("name", "output"), [("top_k_experts", "positions"), ("nearest_centre", "nearest")])
def test_a_wrong_position_fails_its_row(name, output):
    sample, reference = sample_and_reference(ROWS[name])
    from benchmarks.rows.samples import CheckError

    positions = reference[output].copy()
    positions.flat[-1] ^= 1
    with pytest.raises(CheckError, match=r"1 of \d+ results miss"):
        sample.check({**reference, output: positions})


def test_integers_must_be_exact():
    torch = pytest.importorskip("torch")
    from benchmarks.rows import samples

    with pytest.raises(samples.CheckError, match="1 of 2 results miss"):
        samples.check(torch.tensor([0, 4_000_001]), torch.tensor([0, 4_000_000]))


@pytest.mark.parametrize(
    ("result", "wanted", "cause"),
    [
        ([1, 1.05], [1, 1], r"1 of 2 results miss; at \[1\]"),
        ([1, np.nan], [1, 1], "not finite"),
        ([0, 0], [0, 0], "root mean square"),
        ([1], [1, 1], "shape"),
    ],
)
def test_a_wrong_or_trivial_result_fails_its_row(result, wanted, cause):
    torch = pytest.importorskip("torch")
    from benchmarks.rows import samples

    with pytest.raises(samples.CheckError, match=cause):
        samples.check(
            samples.as_tensor(np.array(result, np.float16)), torch.tensor(wanted, dtype=torch.float32)
        )
