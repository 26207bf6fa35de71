import subprocess
import sys

import pytest
import torch
import yaml
from safetensors import safe_open
from torch import nn

import dynfuse
import dynfuse.torch
from tests.support.torch_models import MODELS, prepared

WITHOUT_PYTORCH = (
    "import sys; sys.modules['torch'] = None; from dynfuse.cli.app import run_main; exit(run_main())"
)


def run_without_pytorch(path):
    command = [sys.executable, "-c", WITHOUT_PYTORCH, str(path), "--no-save"]
    return subprocess.run(command, capture_output=True, text=True, check=False, cwd=path.parent)


@pytest.mark.parametrize(("name", "dtype"), [("resnet", torch.float32), ("llama", torch.bfloat16)])
def test_an_exported_model_passes_without_pytorch(name, dtype, tmp_path):
    model, inputs = prepared(*MODELS[name](), dtype=dtype)
    dynfuse.torch.export(model, (), path := tmp_path / "new folder" / "$model.yaml", kwargs=inputs)
    result = run_without_pytorch(path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "tensor logits" in result.stdout
    with safe_open(path.with_suffix(".weights.safetensors"), "pt") as weights:
        assert {key for key, _ in model.named_parameters()} <= set(weights.keys())


def test_the_spec_reads_as_the_module_does(tmp_path):
    model = nn.Sequential(nn.Linear(70, 80), nn.GELU(), nn.LayerNorm(80))
    dynfuse.torch.export(model, (torch.randn(2, 3, 70),), tmp_path / "mlp.yaml")
    assert yaml.safe_load((tmp_path / "mlp.yaml").read_text())["operators"] == [
        'output = layer_norm(gelu(linear(input, "0.weight", "0.bias")), "2.weight", "2.bias")'
    ]


def test_the_expectation_is_the_module_s(tmp_path):
    dynfuse.torch.export(nn.ReLU(), [torch.randn(9)], path := tmp_path / "relu.yaml")
    path.write_text(path.read_text().replace("relu(", "abs("))
    assert run_without_pytorch(path).returncode == 1


class Awkward(nn.Module):
    def forward(self, x, same, scale):
        x.add_(1)
        return {"x": x, "parts": (same * scale, None, 3, same.t())}


def test_arguments_and_results_of_any_form(tmp_path):
    x = torch.randn(3, 2).t()
    before = x.clone()
    dynfuse.torch.export(Awkward(), (x, x, 2.5), path := tmp_path / "awkward.yaml")
    torch.testing.assert_close(x, before)
    outputs = {name: torch.from_numpy(array) for name, array in dynfuse.run_reference(path).items()}
    torch.testing.assert_close(outputs, {"x_": x + 1, "parts_0": x * 2.5, "parts_3": x.t()})


@pytest.mark.parametrize(
    ("model", "args", "name", "cause"),
    [
        (nn.BatchNorm1d(3), (torch.ones(2, 3),), "a.yaml", "changes 'running_mean' in each call"),
        (nn.Dropout(), (torch.ones(2, 3),), "a.yaml", "dynfuse cannot run aten."),
        (nn.ReLU(), torch.ones(2), "a.yaml", "'args' must be a tuple"),
        (nn.ReLU(), (torch.ones(2),), "a.onnx", "must end in .yaml"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(model, args, name, cause, tmp_path):
    with pytest.raises(dynfuse.SpecError, match=cause):
        dynfuse.torch.export(model, args, tmp_path / name)
    assert not list(tmp_path.iterdir())
