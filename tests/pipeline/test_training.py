"""The optimisers beside torch.optim, and training from Python."""

from functools import partial

import numpy as np
import pytest

import dynfuse
from dynfuse.ir.dtypes import DType

torch = pytest.importorskip("torch")

STEPS = 100
RMSPROP = {
    "inputs": ["w", "g"],
    "params": {"lr": None, "alpha": 0.99},
    "tensors": {"squares": {"memory": "auxiliary", "next": "new_squares"}},
    "operators": [
        "new_squares = $alpha * squares + (1 - $alpha) * g * g",
        "new_w = w - $lr * g / (sqrt(new_squares) + 1e-8)",
    ],
    "output": "new_w",
}


def regression(train, dtype="f64", steps=STEPS):
    return {
        "params": {"rows": None},
        "steps": steps,
        "train": {"loss": "loss", **train},
        "tensors": {
            "x": {"shape": ["$rows", 5], "dtype": dtype},
            "w": {"shape": [3, 5], "dtype": dtype, "trainable": True},
            "b": {"shape": [3], "dtype": dtype, "trainable": True},
            "step": {"shape": [], "memory": "auxiliary", "next": "next_step"},
            "loss": {"record": True},
        },
        "blocks": {"rmsprop": RMSPROP},
        "operators": [
            "miss = tanh(linear(x, w, b)) - sin(x[:, :3])",
            "loss = mean(miss * miss)",
            "next_step = step + 1",
            "halving = 0.0625 / round(2 ** floor(step / 20))",
        ],
    }


def arrays(dtype=np.float64, rows=16):
    draw = np.random.default_rng(0).normal
    shapes = {"x": (rows, 5), "w": (3, 5), "b": (3,)}
    return {name: draw(size=shape).astype(dtype) for name, shape in shapes.items()}


def in_pytorch(train, batches):
    """One step for each of `batches`."""
    w, b = (torch.tensor(arrays()[name], requires_grad=True) for name in "wb")
    settings, losses = {key: value for key, value in train.items() if key not in ("optimizer", "clip")}, []
    is_scheduled = settings.get("lr") == "halving"
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW, "rmsprop": torch.optim.RMSprop}
    optimizer = kind[train["optimizer"]]([w, b], **settings | ({"lr": 0.0625} if is_scheduled else {}))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 20, 0.5 if is_scheduled else 1)
    for x in map(torch.tensor, batches):
        optimizer.zero_grad()
        loss = ((x @ w.T + b).tanh() - x[:, :3].sin()).square().mean()
        loss.backward()
        if "clip" in train:
            torch.nn.utils.clip_grad_norm_([w, b], train["clip"])
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return {"loss": np.array(losses), "w": w.detach().numpy(), "b": b.detach().numpy()}


def assert_close(got, wanted, tolerance):
    assert got.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(got[name], wanted[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    "train",
    [
        {"optimizer": "sgd"},
        {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9, "weight_decay": 0.01},
        {"optimizer": "sgd", "lr": "halving", "momentum": 0.8, "nesterov": True, "clip": 0.2},
        {"optimizer": "adamw"},
        {"optimizer": "adamw", "lr": 0.01, "betas": [0.0, 0.9], "eps": 1e-3, "weight_decay": 0.5},
        {"optimizer": "adamw", "lr": "halving", "clip": 0.2},
        {"optimizer": "rmsprop", "lr": 0.01, "alpha": 0.9, "clip": 0.2},
    ],
    ids=lambda train: " ".join(map(str, train.values())),
)
def test_an_optimiser_follows_pytorchs(train):
    got = dynfuse.run_reference(regression(train), arrays())
    assert_close(got, in_pytorch(train, [arrays()["x"]] * STEPS), 1e-11)


def test_a_device_follows_pytorch_and_repeats_its_bits(placement):
    train = {"optimizer": "adamw", "lr": "halving", "clip": 0.2}
    compiled = partial(dynfuse.compile, regression(train, "f32"), {"rows": 16}, **placement)
    first, second = (compiled().run(arrays(np.float32)) for _ in range(2))
    assert_close(first, in_pytorch(train, [arrays()["x"]] * STEPS), 1e-4)
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


def test_a_loop_keeps_the_optimisers_states_as_its_batches_change_size():
    train = {"optimizer": "adamw", "lr": 0.05}
    batches = [arrays(np.float32, rows)["x"] for rows in (12, 12, 9, 14, 12)]
    loop = dynfuse.compile(regression(train, "f32", steps=1), device="cpu").loop(
        {name: arrays(np.float32)[name] for name in "wb"}
    )
    steps = [loop.run({"x": x}) for x in batches]
    got = steps[-1] | {"loss": np.concatenate([step["loss"] for step in steps])}
    assert_close(got, in_pytorch(train, [x.astype(np.float64) for x in batches]), 1e-5)


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16])
def test_a_16_bit_weight_has_f32_moments(dtype):
    """The square of this gradient is 0 in f16."""
    spec = {
        "train": {"loss": "loss", "optimizer": "adamw", "lr": 0.25, "weight_decay": 0, "clip": 1},
        "tensors": {"w": {"dtype": dtype, "trainable": True, "data": {"values": [1, 2]}}},
        "operators": ["loss = sum(cast(w, to=f32)) * 1e-4"],
    }
    w = dynfuse.run_reference(spec)["w"]
    assert w.dtype == dtype.numpy and w.tolist() == [0.75, 1.75]
