"""Weights are packed once, yet every change to them shows in the next result."""

import gc
import weakref
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from dynfuse.runtime import Binding
from dynfuse.torch import instance
from dynfuse.torch.arrays import Layout
from tests.support.torch_models import assert_matches, compiled


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def preparations(monkeypatch):
    """A weak reference to each instance that is made."""
    made, build = [], instance.Instance.__init__

    def recording(self, *arguments):
        made.append(weakref.ref(self))
        build(self, *arguments)

    monkeypatch.setattr(instance.Instance, "__init__", recording)
    return made


def network(device="cpu"):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval().to(device)
    return model, torch.randn(1, 3, 6, 6, device=device)


def optimise(model):
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()


def negate_behind_the_mark(weight):
    """As CUDA's kernels for lists of tensors do, with no request for a pointer to write through."""
    array = Layout.of(weight).array(weight)
    if weight.is_cuda:
        array.set(-array.get())
    else:
        array *= -1


def negate_as_cuda_does_a_list(model):
    negate_behind_the_mark(model[0].weight)
    torch.autograd.graph.increment_version(model[0].weight)


class Negating(torch.optim.Optimizer):
    def step(self):
        negate_behind_the_mark(self.param_groups[0]["params"][0])


def swap(model):
    first, second = model[0].bias, model[1].weight
    first.data, second.data = second.data, first.data


CHANGES = {
    "in place": lambda model: model[0].weight.neg_(),
    "through data": lambda model: model[0].weight.data[2].add_(1),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn_like(model[0].weight)),
    "new parameter": lambda model: setattr(model[0], "weight", nn.Parameter(model[0].weight * 2)),
    "a buffer": lambda model: model[1].running_var.data.mul_(9),
    "loaded": lambda model: model.load_state_dict(network()[0].state_dict()),
    "assigned": lambda model: model.load_state_dict(
        network(model[0].bias.device)[0].state_dict(), assign=True
    ),
    "optimised": optimise,
    "as a list": lambda model: torch._foreach_neg_(list(model.state_dict().values())[:2]),
    "as a list, by hand": negate_as_cuda_does_a_list,
    "optimised by hand": lambda model: Negating(model.parameters(), {}).step(),
    "swapped": swap,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows(change, device):
    model, x = network(device)
    fast = compiled(model)
    for _ in range(4):
        fast(x)
        CHANGES[change](model)
        assert_matches(fast(x), model(x))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.skipped = nn.Buffer(torch.randn(8)), nn.Buffer(torch.tensor([1, 3]))

    def forward(self, at):
        return self.table[at + self.skipped.sum()]


def test_an_index_that_only_the_old_weights_put_out_of_range_is_no_fault(device):
    model = Lookup().to(device)
    fast = compiled(model)
    for _ in range(2):
        fast(torch.tensor([3], device=device))
    model.skipped.zero_()
    assert_matches(fast(torch.tensor([7], device=device)), model.table[7:])


def test_weights_that_cannot_be_marked_cost_no_second_launch(device, monkeypatch):
    model, x = network(device)
    model[0].weight.data = torch.from_dlpack(model[0].weight.detach())
    fast, launches, run_on = compiled(model), [], Binding.run_on
    monkeypatch.setattr(Binding, "run_on", lambda *given: launches.append(given) or run_on(*given))
    for _ in range(3):
        assert_matches(fast(x), model(x))
    assert len(launches) == 3


def test_old_packed_weights_are_freed_before_new_ones_are_made(preparations, device, monkeypatch):
    model, x = network(device)
    fast, build, alive = compiled(model), instance.Instance.__init__, []
    fast(x)
    monkeypatch.setattr(
        instance.Instance, "__init__", lambda *given: alive.append(preparations[0]()) or build(*given)
    )
    model[0].weight.neg_()
    fast(x)
    assert alive == [None]


def test_optimisers_work_as_they_do_without_dynfuse():
    sparse, dense = nn.Parameter(torch.eye(2).to_sparse()), nn.Parameter(torch.ones(2))
    sparse.grad, dense.grad = sparse.detach().clone(), dense.detach().clone()
    torch.optim.SGD([sparse], 1).step()
    torch.compile(partial(torch.optim.SGD.step, torch.optim.SGD([dense], 1)), backend="eager")()
    assert (sparse.to_dense().abs().sum(), dense.abs().sum()) == (0, 0)


def test_a_weight_that_moves_within_its_memory(device):
    layer, both = nn.Linear(4, 4, device=device), torch.randn(2, 4, 4, device=device)
    fast, x = compiled(layer), torch.randn(4, device=device)
    for part in both:
        layer.weight.data = part
        assert_matches(fast(x), layer(x))


def test_a_change_shows_in_every_graph(device):
    model, x = network(device)
    functions = compiled(model), compiled(lambda x: model(x).clone())
    for _ in range(2):
        for function in functions:
            assert_matches(function(x), model(x))
        model[0].weight.data.mul_(-2)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_change_through_numpy_shows(is_early):
    model, x = network()
    fast = compiled(model)
    if not is_early:
        fast(x)
    array = model[0].weight.detach().numpy()
    for _ in range(2):
        fast(x)
        array[0] += 1
        assert_matches(fast(x), model(x))


def test_weights_that_were_made_in_inference_mode(device):
    with torch.inference_mode():
        model, x = network(device)
        fast = compiled(model)
        fast(x)
        model[0].weight.mul_(2)
        assert_matches(fast(x), model(x))


@pytest.mark.parametrize("source", ["memory", "file", "shared"])
def test_unchanged_weights_are_prepared_once_for_all_calls(source, preparations, tmp_path):
    model, x = network()
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    if source == "file":
        model.load_state_dict(load_file(tmp_path / "weights.safetensors"), assign=True)
    fast = compiled(model.share_memory() if source == "shared" else model)
    for _ in range(3):
        assert_matches(fast(x), model(x))
    assert len(preparations) == 1


def test_false_alarms_cost_one_preparation(preparations, device):
    model, x = network(device)
    fast = compiled(model)
    for _ in range(5):
        fast(x)
        model[0].weight.data_ptr()
    assert len(preparations) == 2


def test_a_weight_that_keeps_changing_becomes_an_input(preparations, device):
    model, x = network(device)
    fast = compiled(model)
    for _ in range(8):
        assert_matches(fast(x), model(x))
        model[1].running_mean = model[1].running_mean - 0.1
    assert len(preparations) == 3


def test_modules_that_share_a_graph_keep_their_own_weights(preparations, device):
    (first, x), (second, _) = network(device), network(device)
    fast = compiled(lambda model, x: model(x))
    for model in (first, second, first, second):
        assert_matches(fast(model, x), model(x))
    assert len(preparations) == 2
    del model, second
    gc.collect()
    assert [made() is None for made in preparations] == [False, True]


def test_converting_a_module_frees_its_old_weights(preparations, device):
    model, x = network(device)
    compiled(model)(x)
    old = weakref.ref(model[0].weight.untyped_storage())
    model.half()
    gc.collect()
    assert (old(), preparations[0]()) == (None, None)
