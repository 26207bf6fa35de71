"""What `train` and `trainable` become, and what they refuse."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import dynfuse
from tests.support.specs import load, refusal

W = {"trainable": True, "data": {"values": [1.0, -2.0]}}
SIGN = {"inputs": ["w", "g"], "operators": ["new = w - sign(g)"], "output": "new"}


def fitting(*operators, train=(), tensors=(), **keys):
    return {
        "train": train if train is None else {"loss": "loss", "optimizer": "sgd", **dict(train)},
        "tensors": {"w": W, "loss": {}, **dict(tensors)},
        "operators": list(operators) or ["loss = sum(w * w)"],
        **keys,
    }


def results(spec, **arguments):
    return {name: array.tolist() for name, array in dynfuse.run_reference(spec, **arguments).items()}


def test_without_train_a_trainable_tensor_is_a_constant():
    spec = load(fitting(train=None))
    assert spec.graph.constants == ("w",) and not spec.states and "training" not in spec.params


def test_the_loss_is_that_of_the_weights_before_their_update():
    assert results(fitting(train={"lr": 0.25})) == {"loss": 5, "w": [0.5, -1]}


def test_each_call_of_a_block_has_its_own_weights():
    scale = {"inputs": "x", "tensors": {"s": W}, "operators": ["y = x * s"], "output": "y"}
    spec = fitting("z = scale(w, repeat=2)", "loss = sum(z)", train={"lr": 1}, blocks={"scale": scale})
    assert results(spec) == {"loss": -7, "w": [0, -6], "z/0/s": [0, -6], "z/1/s": [0, -6]}


def test_plain_sgd_has_no_states_of_its_own():
    assert list(load(fitting()).states) == ["w"]


def test_adamw_corrects_its_bias_once_for_all_tensors():
    spec = load(fitting("loss = sum(w * b * c)", train={"optimizer": "adamw"}, tensors={"b": W, "c": W}))
    scalars = [name for name in spec.graph.states if spec.graph.tensors[name].shape == ()]
    assert scalars == ["train/adamw/w/m_bias", "train/adamw/w/v_bias"]
    assert spec.results == ("loss", "w", "b", "c")


@pytest.mark.parametrize(
    ("increment", "counters", "b"), [("1", 1, -3), ("w.shape[0]", 2, -3), ("sum(g) / 2", 2, -1.5)]
)
def test_only_states_that_always_agree_are_shared(increment, counters, b):
    counted = {
        "inputs": ["w", "g"],
        "tensors": {"t": {"shape": [], "memory": "auxiliary", "next": "u"}},
        "operators": [f"u = t + {increment}", "new = w - u * g"],
        "output": "new",
    }
    spec = fitting(
        "loss = sum(w) + sum(b)",
        train={"optimizer": "counted"},
        tensors={"b": {"shape": [1], "trainable": True}},
        blocks={"counted": counted},
        steps=2,
    )
    assert len(load(spec).states) == 2 + counters
    assert results(spec)["b"] == [b]


def test_a_block_hides_a_built_in_optimiser_but_not_the_operators_in_one():
    assert results(fitting(blocks={"sgd": SIGN}))["w"] == [0, -1]
    spec = fitting(train={"optimizer": "AdamW", "lr": 1, "weight_decay": 0}, blocks={"sqrt": SIGN})
    assert results(spec)["w"] == pytest.approx([0, -1], abs=1e-6)


def test_no_local_name_of_the_optimiser_hides_the_learning_rate():
    spec = fitting(train={"lr": "g"}, tensors={"g": {"data": {"values": [[0.25]]}}})
    assert results(spec)["w"] == [0.5, -1]


def test_the_tensors_that_train_adds_can_be_read():
    spec = fitting(
        "loss = sum(w * w)",
        'largest = max("train/gradient/w")',
        train={"clip": 1},
        tensors={"largest": {}, "train/gradient_norm": {}},
    )
    found = results(spec)
    assert (found["largest"], found["train/gradient_norm"]) == pytest.approx((2, 20**0.5))


@pytest.mark.parametrize(
    ("train", "params", "loss"),
    [((), {}, 10), (None, {}, 5), ((), {"training": False}, 10), (None, {"training": 3}, 20)],
)
def test_the_param_training_says_whether_there_is_a_train(train, params, loss):
    spec = fitting("loss = sum(w * w) * $factor", train=train, params={"factor": "1 + $training", **params})
    assert results(spec)["loss"] == loss


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "saved.safetensors"
    entries = {"w": [3, 4], "head.a": [1, 1], "body.a": [2, 2], "head.unused": [0]}
    save_file({name: np.float32(each) for name, each in entries.items()} | {"count": np.int64([1])}, path)
    return str(path)


@pytest.mark.parametrize("train", [(), None])
def test_saved_weights_come_before_a_trainable_tensors_data(saved, train):
    assert results(fitting(train=train, weights=saved))["loss"] == 25


def test_patterns_make_a_files_entries_trainable(saved):
    operators, weights = ['loss = sum(w * "head.a" * "body.a")'], {"file": saved, "trainable": ["head.*"]}
    spec = fitting(*operators, train={"lr": 1}, tensors={"w": {"constant": True}}, weights=weights)
    assert results(spec) == {"loss": 14, "head.a": [-5, -7]}
    assert not load({**spec, "train": None}).states


@pytest.mark.parametrize(
    ("pattern", "cause"), [("haed.*", "'haed.*' matches no entry"), ("c*", "only floats can be trainable")]
)
def test_a_pattern_must_match_floats(saved, pattern, cause):
    spec = fitting("loss = sum(w * cast(count, to=f32))", weights={"file": saved, "trainable": pattern})
    assert cause in refusal(spec).cause


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({**fitting(), "train": "loss"}, "should be a mapping"),
        ({**fitting(), "train": {"loss": "loss"}}, "'optimizer' is required"),
        (fitting(train={"loss": "los"}), "unknown tensor 'los'; did you mean 'loss'"),
        (fitting("loss = w * w"), "'loss' must be a float of one element, but 'loss' is f32[2]"),
        (fitting("loss = argmax(w, axis=0)"), "must be a float of one element"),
        (fitting(train={"optimizer": "adam"}), "unknown optimizer 'adam'; did you mean 'adamw'"),
        (fitting(train={"optimizer": "with_momentum"}), "unknown optimizer"),
        (fitting(train={"betas": [0.9, 0.9]}), "train with sgd: unknown key 'betas'"),
        (fitting(train={"optimizer": "adamw", "betas": [0.9, 1]}), "betas[1]: should be less than 1"),
        (fitting(train={"nesterov": True}), "needs a 'momentum'"),
        (fitting(train={"clip": 0}), "clip: should be greater than 0"),
        (fitting(train={"lr": -1}), "'lr' must be a finite number of at least 0"),
        (fitting(train={"lr": [1]}), "'lr' must be a finite number"),
        (fitting(train={"lr": "w"}), "'lr' must be a float of one element"),
        (fitting(train={"lr": "rate"}), "unknown tensor 'rate'"),
        (fitting(tensors={"w": {"data": W["data"]}}), "no tensor is trainable"),
        (fitting(tensors={"b": W}), "tensor 'b': it is trainable, but the loss does not depend on it"),
        (fitting("loss = sum(w * stop_gradient(b))", tensors={"b": W}), "'b': it is trainable, but"),
        (fitting("loss = sum(where(b > 0, w, 0))", tensors={"b": W}), "'b': it is trainable, but"),
        (fitting(tensors={"w": {**W, "dtype": "i32"}}), "only floats can be trainable"),
        (fitting(tensors={"w": {**W, "next": "w"}}), "it cannot have 'next'"),
        (fitting(tensors={"w": {**W, "constant": True}}), "it cannot have 'constant'"),
        (fitting(tensors={"w": {**W, "memory": "auxiliary"}}), "cannot be auxiliary"),
        (fitting(tensors={"loss": {"trainable": True}}), "an operator writes it"),
        (fitting(train={"lr": 1}, blocks={"sgd": SIGN}), "train with sgd: unknown key 'lr'"),
        (fitting(blocks={"sgd": {**SIGN, "params": {"lr": None}}}), "the param 'lr' has no default"),
        (fitting(blocks={"sgd": {**SIGN, "inputs": ["g"]}}), "takes the inputs [g], but got 2"),
        (fitting(blocks={"sgd": {**SIGN, "operators": ["new = sum(g)"]}}), "'sgd' makes it f32[]"),
        (fitting(blocks={"sgd": {**SIGN, "operators": ["new = w > g"]}}), "'sgd' makes it bool[2]"),
    ],
)
def test_refusals(spec, cause):
    assert cause in refusal(spec).cause


def test_a_refusal_has_the_place_of_its_key():
    error = refusal("""
        tensors: {w: {shape: [2], trainable: true}, loss: {}}
        operators: [loss = sum(w)]
        train:
          loss: loss
          optimizer: sgd
          momentum: -1
    """)
    assert (error.location.line, error.location.column) == (6, 13)
