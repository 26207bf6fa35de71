"""Records outputs as the files that specs expect."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import safetensors.numpy
from numpy.lib import format as npy

from dynfuse.errors import SpecError
from dynfuse.experiments.diagnose.tolerances import compare_arrays, has_nothing_finite
from dynfuse.experiments.jobs import point_label
from dynfuse.experiments.run.outcomes import Outcome
from dynfuse.experiments.store.folders import replace_file, write_npz
from dynfuse.experiments.store.make_records import bf16_widened
from dynfuse.ir.dtypes import Array
from dynfuse.spec import Spec
from dynfuse.spec.data.files import HUB_SCHEME, DataFile
from dynfuse.spec.data.sources import Stored
from dynfuse.spec.language.params import placed


class Recorder:
    """Collects every run's outputs before it writes any, so that a refusal changes nothing."""

    def __init__(self) -> None:
        #: By path, then by key: an array and, for messages, its tensor and run.
        self._files: dict[Path, dict[str, tuple[Array, str]]] = defaultdict(dict)
        self._read_as_data: set[tuple[Path, str]] = set()

    def add(self, outcome: Outcome) -> None:
        """A run that fails another of its checks is not worth expecting, and is left out."""
        spec, run = outcome.spec, outcome.run
        if not isinstance(spec, Spec) or run is None or outcome.result.exit_status:
            return
        sources = (entry.source for entry in spec.inputs.values())
        self._read_as_data |= {
            (each.file.path.resolve(), each.key) for each in sources if isinstance(each, Stored)
        }
        root = spec.definition.document.root
        for output in run.report.outputs:
            expected = spec.expect.tensors.get(output.name)
            if expected is None or expected.file is None:
                continue
            point = f" at {point_label(outcome.job.point)}" if outcome.job.point else ""
            owner = f"'{output.name}' of {spec.name}{point}"
            array = bf16_widened(run.outputs[output.name])
            with placed(root.nearest("expect", "tensors", output.name)):
                path = _writable(expected.file, root.origin.folder, expected.key)
                if has_nothing_finite(array):
                    raise SpecError(f"nothing was recorded: no element of {owner} is finite")
                key = "" if path.suffix.lower() == ".npy" else expected.key or output.name
                first, first_owner = self._files[path].setdefault(key, (array, owner))
                if not compare_arrays(array, first, expected, output.rtol).passed:
                    raise SpecError(
                        f"nothing was recorded: {first_owner} and {owner} differ, but would share "
                        f"'{expected.file}'; give each its own file, as in 'y-$batch.npy'"
                    )

    def write(self) -> list[Path]:
        """An archive keeps its other entries."""
        contents = {}
        for path, entries in self._files.items():
            if any((path, key) in self._read_as_data for key in entries):
                raise SpecError(f"nothing was recorded: it would replace input data in {path}")
            earlier = DataFile(path.name, path) if "" not in entries and path.exists() else None
            kept = {key: earlier.read(key) for key in earlier.keys} if earlier else {}
            contents[path] = kept | {key: array for key, (array, _) in entries.items()}
        for path, arrays in contents.items():
            replace_file(path, partial(_write_arrays, path.suffix.lower(), arrays))
        return list(contents)


def without_expected_files(spec: Spec) -> Spec:
    inline = {name: expected for name, expected in spec.expect.tensors.items() if expected.file is None}
    return replace(spec, expect=spec.expect.model_copy(update={"tensors": inline}))


def _writable(file: str, folder: Path, key: str | None) -> Path:
    suffix = Path(file).suffix.lower()
    if file.startswith(HUB_SCHEME) or suffix not in (".npy", ".npz", ".safetensors"):
        raise SpecError(f"cannot record '{file}': it must be a local .npy, .npz or .safetensors file")
    if key and suffix == ".npy":
        raise SpecError(f"'{file}' holds one array, so it takes no 'key'")
    return (folder / file).resolve()


def _write_arrays(suffix: str, arrays: Mapping[str, Array], file: IO[bytes]) -> None:
    if suffix == ".npy":
        npy.write_array(file, arrays[""], allow_pickle=False)
    elif suffix == ".npz":
        write_npz(arrays, file)
    else:
        file.write(safetensors.numpy.save(dict(arrays)))
