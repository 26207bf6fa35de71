"""Data sets in batches: which examples each step sees, and what a run makes of them."""

import numpy as np
import pytest
import torch

import dynfuse
from dynfuse.errors import SpecError
from dynfuse.pipeline import Engine, Resolver
from dynfuse.runtime import open_device
from dynfuse.spec import Definition, read_document

X = np.random.default_rng(0).normal(size=(23, 5)).astype(np.float32)
LABELS = np.arange(23) % 3
W = np.random.default_rng(1).normal(size=(3, 5)).astype(np.float32)
DATA = {"x": X, "label": LABELS}
#: Of seven examples in the first epoch, with seed 0. Stored specs rely on it.
ORDER = [0, 3, 1, 2, 4, 5, 6]


def classifier(tensors=(), operators=(), steps=None, **batches):
    return {
        "steps": steps or {"epochs": 3},
        "batches": {"of": ["x", "label"], "size": 8, **batches},
        "train": {"loss": "loss", "optimizer": "sgd", "lr": 0.1, "momentum": 0.5},
        "tensors": {
            "x": {},
            "label": {},
            "w": {"trainable": True, "data": {"values": W}},
            "loss": {"metric": "min"},
            **dict(tensors),
        },
        "operators": ["logits = linear(x, w)", "loss = mean(cross_entropy(logits, label))", *operators],
    }


def visitor(count, size, steps, **batches):
    """Its example i is the number i. It returns when each was last seen, and how often."""
    return {
        "steps": steps,
        "batches": {"of": "x", "size": size, **batches},
        "params": {"n": count},
        "tensors": {
            "x": {"shape": ["$n"], "dtype": "i32", "data": {"values": list(range(count))}},
            "seen": {"shape": [], "dtype": "i32", "next": "seen_after", "memory": "auxiliary"},
            "visits": {"shape": ["$n"], "dtype": "i32", "next": "more_visits"},
            "turn": {"collect": True},
        },
        "operators": [
            "turn = seen + cast(arange(stop=x.shape[0]), to=i32)",
            "seen_after = seen + x.shape[0]",
            "more_visits = visits + sum(cast(x[:, None] == cast(arange(stop=$n), to=i32), to=i32), axis=0)",
        ],
    }


def both(spec, inputs=None, **placement):
    got = dynfuse.compile(spec, **placement or {"device": "cpu"}).run(inputs)
    wanted = dynfuse.run_reference(spec, inputs)
    assert got.keys() == wanted.keys()
    for name, array in wanted.items():
        assert got[name].dtype == array.dtype
        np.testing.assert_allclose(got[name], array, rtol=1e-5, atol=1e-6, strict=True, err_msg=name)
    return got


def test_training_and_validation_are_those_of_pytorch(placement):
    got = both(classifier(validation=0.2), DATA, **placement)
    w, x, label = torch.tensor(W, requires_grad=True), torch.tensor(X), torch.tensor(LABELS)
    optimizer = torch.optim.SGD([w], lr=0.1, momentum=0.5)
    for _ in range(3):
        total = 0
        for part in (slice(0, 8), slice(8, 16), slice(16, 18)):
            loss = torch.nn.functional.cross_entropy(x[part] @ w.T, label[part])
            optimizer.zero_grad(), loss.backward(), optimizer.step()
            total += loss.item() * len(x[part])
    np.testing.assert_allclose(got["w"], w.detach(), rtol=1e-5)
    assert got["loss"] == pytest.approx(total / 18, rel=1e-5)
    held_out = torch.nn.functional.cross_entropy(x[18:] @ w.T, label[18:]).item()
    assert got["validation/loss"] == pytest.approx(held_out, rel=1e-5)


def test_each_epoch_has_its_own_order_and_sees_every_example_once(placement):
    got = both(visitor(11, 4, {"epochs": 2}, shuffle=True), **placement)
    assert got["visits"].tolist() == [2] * 11
    assert sorted(got["turn"]) == list(range(11, 22))
    first = dynfuse.run_reference(visitor(11, 4, None, shuffle=True))["turn"]
    assert first.tolist() != (got["turn"] - 11).tolist()


def test_the_order_depends_only_on_the_seed_and_never_changes():
    def order(size, seed):
        return np.argsort(
            dynfuse.run_reference(visitor(7, size, None, shuffle=True) | {"seed": seed})["turn"]
        )

    assert order(2, 0).tolist() == order(7, 0).tolist() == ORDER
    assert order(2, 1).tolist() != ORDER


@pytest.mark.parametrize(
    ("count", "size", "steps", "visits", "turns"),
    [
        (5, 2, None, [1] * 5, [0, 1, 2, 3, 4]),
        (5, 2, 1, [1, 1, 0, 0, 0], [0, 1]),
        (5, 2, 4, [2, 2, 1, 1, 1], [5, 6]),
        (5, 9, {"epochs": 2}, [2] * 5, [5, 6, 7, 8, 9]),
    ],
)
def test_a_run_is_one_epoch_or_as_many_steps_as_it_says(count, size, steps, visits, turns):
    got = both(visitor(count, size, steps))
    assert (got["visits"].tolist(), got["turn"].tolist()) == (visits, turns)


def test_until_ends_a_run_within_an_epoch():
    spec = visitor(5, 2, {"epochs": 50, "until": "done"})
    spec["operators"].append("done = seen_after >= 104")
    got = both(spec)
    assert (got["visits"].tolist(), got["turn"].tolist()) == ([21, 21, 21, 21, 20], [100, 101, 102, 103])


@pytest.mark.parametrize("launcher", ["opencl", "cuda"])
@pytest.mark.parametrize("epochs", [1, 2], ids=["streamed", "resident"])
def test_a_data_set_of_many_windows_arrives_whole(request, launcher, epochs):
    placement = request.getfixturevalue("cuda") and {} if launcher == "cuda" else {"device": "cpu"}
    x = np.random.default_rng(0).integers(0, 256, (1030, 1 << 16), np.uint8)
    spec = {
        "steps": {"epochs": epochs},
        "batches": {"of": "x", "size": 100, "shuffle": True},
        "tensors": {"x": {}, "ends": {"collect": True}},
        "operators": ["ends = x[:, ::65535]"],
    }
    got = dynfuse.compile(spec, target="portable", launcher=launcher, **placement).run({"x": x})
    np.testing.assert_array_equal(got["ends"], x[:, ::65535])


def test_validation_changes_no_state_and_is_not_training():
    tensors = {"count": {"shape": [], "next": "more"}, "mode": {"metric": "max"}, "so_far": {"metric": "max"}}
    operators = ["more = count + 1", "mode = cast($training, to=i32)", "so_far = count * 1"]
    got = both(classifier(tensors, operators, steps=4, validation=0.2), DATA)
    assert [got[name] for name in ("count", "mode", "validation/mode", "validation/so_far")] == [4, 1, 0, 4]
    plain = dynfuse.compile(classifier(steps=4), device="cpu").run({"x": X[:18], "label": LABELS[:18]})
    np.testing.assert_array_equal(got["w"], plain["w"])


def test_validation_may_have_data_of_its_own():
    own = {"x": {"values": X[18:]}, "label": {"values": LABELS[18:].tolist()}}
    got = both(classifier(validation=own), {"x": X[:18], "label": LABELS[:18]})
    shared = dynfuse.run_reference(classifier(validation=0.2), DATA)
    assert got["validation/loss"] == pytest.approx(shared["validation/loss"], rel=1e-5)


def test_a_param_that_is_the_size_and_a_first_dimension_follows_the_last_batch():
    spec = {
        "params": {"batch": 8},
        "batches": {"of": "x", "size": "$batch"},
        "tensors": {"x": {"shape": ["$batch", 5]}, "y": {"collect": True}, "sizes": {"record": True}},
        "operators": ["y = reshape(x, shape=[$batch, 1, 5])", "sizes = sum(x * 0) + $batch"],
    }
    got = both(spec, {"x": X})
    assert got["sizes"].tolist() == [8, 8, 7]
    np.testing.assert_array_equal(got["y"], X[:, None])


@pytest.mark.parametrize("shape", [None, ["$n", "$length"]])
def test_examples_of_different_shapes_run_one_by_one(tmp_path, shape):
    lengths = [6, 9, 7, 1, 6, 12]
    for number, length in enumerate(lengths):
        np.save(tmp_path / f"{number}.npy", np.arange(length, dtype=np.float32))
    spec = {
        "params": {"n": None, "length": None} if shape else {},
        "batches": {"of": "x", "size": 1, "shuffle": True, "validation": 0.3},
        "tensors": {
            "x": {"shape": shape, "data": {"files": str(tmp_path / "*.npy")}},
            "y": {"collect": True},
            "total": {"metric": "max"},
        },
        "operators": [f"y = sum(x, axis=1) / {'$length' if shape else 'x.shape[1]'}", "total = sum(x)"],
    }
    got = both(spec)
    assert got["y"].tolist() == [2.5, 4, 3, 0]
    assert got["validation/total"] == (15 + 66) / 2


def test_a_record_may_skip_steps_and_goes_on_through_a_loop():
    spec = {
        "steps": 8,
        "tensors": {"n": {"shape": [], "dtype": "i32", "next": "m"}, "seen": {"record": {"every": 3}}},
        "operators": ["m = n + 1", "seen = n * 1"],
    }
    assert both(spec)["seen"].tolist() == [0, 3, 6]
    pipeline = dynfuse.compile(spec, device="cpu")
    loop = pipeline.loop()
    assert [loop.run(steps=steps)["seen"].tolist() for steps in (4, 2, 4)] == [[0, 3], [], [6, 9]]
    (binding := pipeline.bind(outputs={"seen": (bound := np.empty(3, np.int32))})).launch()
    binding.wait()
    assert bound.tolist() == [0, 3, 6]


def test_a_loop_goes_on_through_the_data_set():
    pipeline = dynfuse.compile(classifier(shuffle=True, validation=0.2), device="cpu")
    loop = pipeline.loop(DATA)
    loop.run(steps=2)
    assert [each["loss"].shape for each in loop.stream(steps=3)] == [()] * 3
    got, whole = loop.run(steps=4), pipeline.run(DATA)
    for name, array in whole.items():
        np.testing.assert_array_equal(got[name], array)
    with pytest.raises(SpecError, match="'x' cannot be replaced once a loop has begun"):
        loop.run(DATA)
    with pytest.raises(SpecError, match=r"a binding cannot feed them; use run\(\) or loop\(\)"):
        pipeline.bind(DATA)


GROWING = {
    "steps": 4,
    "tensors": {
        "s": {"data": {"values": [1, 2]}, "next": "t"},
        "total": {"record": {"every": 2}},
        "last": {},
    },
    "operators": ["total = sum(s)", "t = reshape(total + 1, shape=[1])", "last = total * 2"],
}
TRAINING = classifier(
    {"x": {"data": {"values": X}}, "label": {"data": {"values": LABELS}}, "logits": {"collect": True}},
    steps={"epochs": 2},
    shuffle=True,
    validation=0.2,
)


@pytest.mark.parametrize("source", [GROWING, TRAINING], ids=["changing state", "training"])
def test_a_run_goes_on_from_wherever_it_was_saved(source):
    spec, engine = Resolver(Definition(read_document(source))).resolve(), Engine(open_device("cpu"))
    (unbroken := engine.stepper()).start(spec, {})
    saves = []
    unbroken.run(spec.steps.count, lambda *_: saves.append(unbroken.saved()))
    assert len(saves) > 2
    for saved in saves:
        (resumed := engine.stepper()).start(spec, {})
        resumed.restore(saved)
        assert resumed.finish(lambda *_: None).taken == spec.steps.count
        np.testing.assert_equal(resumed.results(), unbroken.results())
        np.testing.assert_equal(resumed.history.saved(), unbroken.history.saved())


@pytest.mark.parametrize(
    ("spec", "inputs", "cause"),
    [
        (classifier(), {"x": X, "label": LABELS[:20]}, "'x' has 23 examples, but 'label' has 20"),
        (classifier(), {"x": X[:0], "label": LABELS[:0]}, r"its shape \[0, 5\] has no examples"),
        (classifier(of=["x", "lable"]), DATA, "unknown input 'lable'.*'label'"),
        (classifier(of=["x", "w"]), DATA, "it is under 'batches', so it cannot have 'trainable'"),
        (classifier(of=["x", "label", "loss"]), DATA, "'loss' is computed by an operator"),
        (classifier(validation=0.01), DATA, "a share of 0.01 of 23 leaves none to validate on"),
        (classifier(validation=1), DATA, "validation: should be less than 1"),
        (classifier(validation={"x": {"values": X}}), DATA, "exactly these inputs: x, label"),
        (
            classifier(validation={"x": {"values": X[:, :4]}, "label": {"values": LABELS}}),
            DATA,
            r"an example of 'x' is \[5\], but one to validate on is \[4\]",
        ),
        (classifier({"loss": {}}, validation=0.2), DATA, "a validation gives only metrics"),
        (classifier({"logits": {"metric": "max"}}), DATA, "a metric has one element"),
        (classifier({"loss": {"collect": True}}), DATA, "a row for each of a batch's 8 examples"),
        (classifier({"logits": {"record": True}}), DATA, r"a recorded tensor has one shape.*\[7, 3\]"),
        (classifier({"y": {"collect": True}}, ["y = linear(x, x)"]), DATA, "a row of a collected tensor"),
        (
            classifier({"y": {}}, ["y = reshape(x, shape=[40])"]),
            DATA,
            r"after the first, when 'x' is \[7, 5\]",
        ),
        (classifier({"s": {"shape": [8, 3], "next": "logits"}}), DATA, "a state keeps its shape"),
        (
            classifier({"p": {"shape": [], "data": {"fill": "0.1 * $training"}}}, validation=0.2),
            DATA,
            r"'p': an input or a state is the same in every step.* \(in a batch to validate",
        ),
        (classifier(steps={"epochs": 1, "count": 2}), DATA, "either 'count' or 'epochs'"),
        (classifier() | {"batches": None}, DATA, "'epochs' needs 'batches'"),
        (classifier({"logits": {"collect": True}}, steps=2) | {"batches": None}, DATA, "'collect' needs"),
        (classifier() | {"expect": {"metrics": {"los": {"at_most": 1}}}}, DATA, "unknown metric 'los'"),
    ],
)
def test_a_mistake_is_refused_by_name(spec, inputs, cause):
    with pytest.raises(SpecError, match=cause):
        dynfuse.run_reference(spec, inputs)
