"""`dynfuse import`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dynfuse.cli.flags import assignments
from dynfuse.errors import Location, SpecError


def import_model(
    model: Annotated[
        Path, Argument(metavar="MODEL", help="An .onnx model, or a language model's checkpoint.")
    ],
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="SPEC", help="The spec to write. Default: the model's name, here."),
    ] = None,
    precision: Annotated[
        str | None, Option(metavar="DTYPE", help="Convert every float to f16, bf16, f32 or f64.")
    ] = None,
    sizes: Annotated[
        list[str] | None, Option("--set", metavar="NAME=SIZE", help="Fix a symbolic dimension.")
    ] = None,
    outputs: Annotated[
        list[str] | None,
        Option(
            "--outputs", metavar="NAME,...", help="Cut the model: compute these tensors, not its outputs."
        ),
    ] = None,
) -> None:
    """Write an ONNX model as a spec, with its weights beside it; or a language model's spec, to edit."""
    from dynfuse.experiments.jobs import address_of
    from dynfuse.ir.dtypes import DType
    from dynfuse.models.model_specs import is_checkpoint
    from dynfuse.onnx_import import require_onnx

    if is_checkpoint(name := address_of(model)):
        if sizes or outputs:
            raise SpecError("--set and --outputs are for ONNX models; a language model's spec can be edited")
        _import_checkpoint(name, output, precision)
        return
    require_onnx()
    from dynfuse.onnx_import.files import read_model, write_spec

    floats = {name: dtype for dtype in DType if dtype.is_float for name in (dtype.value, dtype.numpy.name)}
    if precision is not None and precision.lower() not in floats:
        raise SpecError(f"--precision takes f16, bf16, f32 or f64, not '{precision}'")
    path = _spec_path(output, model.stem)
    # A model often lies beside files of these names that came with it, such as model.safetensors.
    weights = path.with_suffix(".safetensors")
    if os.path.lexists(weights) and not path.exists():
        raise SpecError(
            "the weights would replace this file; name another spec with -o", Location(str(weights))
        )

    dtype = floats[precision.lower()] if precision else None
    imported = read_model(model, dtype, _read_sizes(sizes), outputs or [])
    written = write_spec(imported, path, f"Imported from {model.name}.")
    print(f"Wrote {' and '.join(map(str, written))}. Run it with: dynfuse-run {shlex.quote(str(path))}")


def _import_checkpoint(name: str, output: Path | None, precision: str | None) -> None:
    from dynfuse.experiments.store.folders import replace_file
    from dynfuse.experiments.store.locks import relative_address
    from dynfuse.models.checkpoint import open_checkpoint
    from dynfuse.models.export import spec_text
    from dynfuse.models.model_specs import document_of_checkpoint
    from dynfuse.models.settings import ModelSettings

    ModelSettings(precision=precision)
    path = _spec_path(output, document_of_checkpoint(name).header().name)
    checkpoint = open_checkpoint(name)
    address = relative_address(checkpoint.address, path.parent)
    replace_file(path, spec_text(checkpoint, address, {"precision": precision} if precision else {}))
    print(f'Wrote {path}. Run it with: dynfuse-run {shlex.quote(str(path))} --set prompt="TEXT"')


def _spec_path(output: Path | None, stem: str) -> Path:
    path = output or Path()
    if path.is_dir():
        path /= f"{stem}.yaml"
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise SpecError("the spec's name must end in .yaml or .yml", Location(str(path)))
    if output is None and os.path.lexists(path):
        raise SpecError("the file exists; to replace it, name it with -o", Location(str(path)))
    return path


def _read_sizes(entries: list[str] | None) -> dict[str, int]:
    sizes = assignments("--set", "NAME=SIZE, with a whole number", entries)
    for name, size in sizes.items():
        if not size.isdecimal():
            raise SpecError(f"--set takes NAME=SIZE, with a whole number, not '{name}={size}'")
    return {name: int(size) for name, size in sizes.items()}
