"""Networks from timm and transformers, with random weights, and their way through ONNX into specs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.measure.workers import GpuLock
from benchmarks.rows.samples import as_tensor, check, error_shares
from benchmarks.rows.table import Row
from dynfuse.ir.dtypes import Array, DType
from dynfuse.onnx_import.files import read_model, write_spec
from dynfuse.spec import Spec


class Network(torch.nn.Module):
    """A library's model, from NCHW images or token ids to one tensor."""

    def __init__(self, body: torch.nn.Module) -> None:
        super().__init__()
        self.body = body
        self.channels_last = False

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return self.body(x).last_hidden_state
        return self.body(x.contiguous(memory_format=torch.channels_last) if self.channels_last else x)

    def as_peer(self) -> "Network":
        """Channels-last inside, which is what cuDNN runs fastest."""
        self.channels_last = True
        return self.to(memory_format=torch.channels_last)


def build(row: Row, params: Mapping[str, Any], place: str) -> tuple[Network, Tensor]:
    """The row's network in f16, and its input."""
    sizes = {name: params.get(name, size) for name, size in row.sizes.items()}
    torch.manual_seed(0)
    with torch.no_grad():
        body, x = (_language_model if "length" in sizes else _image_model)(row.definition, place, **sizes)
    return Network(body).half().eval().requires_grad_(False), x


def _image_model(name: str, place: str, batch: int) -> tuple[torch.nn.Module, Tensor]:
    import timm

    model = timm.create_model(name).to(place).eval()
    hooks = []
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            # timm starts some scales at 0, which would hide whole branches from the check. With no
            # biases, a deep random network is chaotic, and magnifies rounding errors past any tolerance.
            norm.weight.fill_(0.5)
            norm.bias.normal_(16, 3).round_().div_(32)
            hooks.append(norm.register_forward_pre_hook(_take_statistics))
    images = torch.randn(max(batch, 4), *model.pretrained_cfg["input_size"], device=place)
    model(images)
    for hook in hooks:
        hook.remove()
    return model, images[:batch].half()


def _take_statistics(norm: torch.nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
    """The exporter folds a norm into its layer. Rounded like this, that changes no weight or bias in f16."""
    variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
    deviation = 2 ** (variance + norm.eps).sqrt().log2().round().clamp(-7, 7)
    norm.running_mean = (mean / deviation * 16).round() / 16 * deviation
    norm.running_var, norm.eps = deviation**2, 1e-12


def _language_model(
    name: str, place: str, batch: int, length: int, **sizes: int
) -> tuple[torch.nn.Module, Tensor]:
    import transformers

    config = transformers.AutoConfig.for_model(name, use_cache=False, **sizes)
    options = {"add_pooling_layer": False} if name == "roberta" else {}
    with torch.device(place):  # A large model's weights are drawn there, in a fraction of the time.
        model = transformers.AutoModel.from_config(config, **options)
    return model, torch.randint(3, config.vocab_size, (batch, length), device=place)


def export(row: Row, params: Mapping[str, Any], place: str, folder: Path, gpu: GpuLock) -> None:
    """Write the row's spec into the folder, as `dynfuse import` does, and what `Exported` reads."""
    with gpu.shared(), torch.no_grad():
        network, x = build(row, params, place)
        wide = x.float() if x.is_floating_point() else x
        rounded = network(x)
        wanted = network.float()(wide)
        own_share = float(error_shares(rounded, wanted).max())
        saved = {"x": x.cpu(), "wanted": wanted.cpu(), "own_share": own_share}
        # Most models come in f32, and are converted on import. Large decoders come in f16.
        comes_in_f16 = row.definition == "mistral"
        network, wide = (network.half() if comes_in_f16 else network).cpu(), wide.cpu()
    torch.save(saved, folder / f"{row.name}.pt")
    path = folder / f"{row.name}.onnx"
    torch.onnx.export(network, (wide,), path, input_names=["x"], output_names=["y"], verbose=False)
    write_spec(read_model(path, None if comes_in_f16 else DType.F16), row.path(folder), row.name)


@dataclass(frozen=True)
class Exported:
    """An exported network's data, and the check of its result."""

    spec: Spec
    x: Tensor
    wanted: Tensor
    #: How much of the tolerance eager PyTorch takes in f16.
    own_share: float

    @classmethod
    def read(cls, row: Row, spec: Spec, folder: Path) -> "Exported":
        return cls(spec, **torch.load(folder / f"{row.name}.pt"))

    def array(self, name: str) -> Array:
        return self.x.numpy() if name == "x" else self.spec.load(name)

    def check(self, results: Mapping[str, Array]) -> float:
        """Rounding errors grow with depth, so a network may also have twice PyTorch's own."""
        return check(as_tensor(results["y"]), self.wanted, most=max(1, 2 * self.own_share))
