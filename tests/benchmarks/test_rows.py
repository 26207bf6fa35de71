import numpy as np
import pytest

from benchmarks.rows import ROWS, SPECS, select
from dynfuse.errors import SpecError
from dynfuse.reference import evaluate

SMALL = {"batch": 1, "size": 32, "rows": 5, "m": 8, "n": 24, "k": 40, "length": 9, "layers": 2, "heads": 2}


def test_every_spec_is_a_row_that_loads():
    assert {row.path for row in ROWS.values()} == set(SPECS.rglob("*.yaml"))
    assert [len(select([group])) for group in ("main", "variants", "cpu")] == [14, 10, 5]
    assert all(len(row.load().graph.outputs) == 1 for row in ROWS.values())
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


@pytest.mark.parametrize("name", [name for name in ROWS if name not in ("resnet50_b1", "resnet18_b16")])
def test_peers_compute_what_the_specs_say(name):
    pytest.importorskip("torch")
    from benchmarks import data, peers

    row = ROWS[name]
    sample = data.draw(row, row.load(SMALL), "cpu")
    [reference] = evaluate(
        sample.spec.graph, {tensor: sample.array(tensor) for tensor in sample.tensors}
    ).values()
    assert data.check(reference, sample.wanted()) < 0.2
    if row.group == "cpu":
        pytest.importorskip("onnxruntime")
        assert data.check(peers.cpu_peer(sample, 1)[1](), sample.wanted()) < 0.2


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
    from benchmarks import data

    with pytest.raises(data.CheckError, match=cause):
        data.check(np.array(result, np.float16), torch.tensor(wanted, dtype=torch.float32))
