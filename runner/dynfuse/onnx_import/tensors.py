"""Reads the tensors that a model stores, in itself or in files beside it."""

import os
from pathlib import Path

import onnx

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Array
from dynfuse.onnx_import.element_types import read_dtype
from dynfuse.ops.rules import require


def read_tensor(tensor: onnx.TensorProto, model_path: Path | None) -> Array:
    read_dtype(tensor.data_type)
    folder = ""
    require(min(tensor.dims, default=0) >= 0, f"its shape {list(tensor.dims)} has a negative size")
    if onnx.external_data_helper.uses_external_data(tensor):
        if model_path is None:
            raise SpecError("its external data is not loaded")
        # The library follows no link, so it is given the file itself. It checks the bounds.
        tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
        for entry in tensor.external_data:
            if entry.key == "location":
                folder, entry.value = os.path.split(data_file(tensor.name, str(entry.value), model_path))
    try:
        return onnx.numpy_helper.to_array(tensor, folder)
    except (TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise SpecError(f"cannot read its data: {error}") from None


def data_file(tensor: str, location: str, model_path: Path) -> Path:
    """Links may lead to where the model itself lies, or to the blobs of a hub cache, but nowhere else.

    An `OSError` ends the import, since the other tensors would only repeat it.
    """
    subject = f"the data of '{tensor}' is in {location!r}"
    if not location.isprintable() or Path(location).anchor or ".." in Path(os.path.normpath(location)).parts:
        raise OSError(f"{subject}, which is no path inside the model's folder")
    folder, file = model_path.parent.resolve(), Path(os.path.realpath(model_path.parent / location))
    blobs = [(each.parent / "blobs").resolve() for each in folder.parents if each.name == "snapshots"]
    if not any(map(file.is_relative_to, [folder, model_path.resolve().parent, *blobs])):
        raise OSError(f"{subject}, a link that leads out of the model's folder")
    if not file.is_file():
        raise OSError(f"{subject}, but there is no such file beside the model")
    return file
