import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from dynfuse.experiments.jobs import Overrides, RunOptions, jobs_of
from dynfuse.experiments.store.locks import fingerprint, input_hashes
from tests.support.commands import report_in, write
from tests.support.specs import SPECS

FOLDERS = """
    params: {size: 2, length: null}
    steps: {epochs: 2}
    batches:
      of: [x, weight]
      size: $size
      shuffle: true
      validation: {x: {files: 'held out/*.npy'}, weight: {values: [$size, 3]}}
    tensors:
      x: {shape: [$size, $length], data: {files: 'takes [$$1]'}}
      weight: {data: {file: weights.csv, columns: weight}}
      sums: {collect: true}
      most: {metric: max}
      least: {metric: min}
      trace: {record: {every: 2}}
    operators:
      - sums = sum(x, axis=1) * weight
      - most = max(sums)
      - least = min(sums)
      - trace = mean(sums) / $size
    expect: {metrics: {most: {at_least: 1}}}
"""


def make_project(lengths=(3, 3, 3)):
    write("project/s.yaml", FOLDERS)
    write("project/weights.csv", "name,weight\nAda,1\nBo,2\nCy,3")
    for folder, sizes in (("takes [$1]", lengths), ("held out", lengths[1:])):
        Path("project", folder).mkdir()
        for number, size in enumerate(sizes):
            np.save(f"project/{folder}/{number}.npy", np.arange(size, dtype="f4") + number)


def assert_same_run(first, second):
    first, second = report_in(first), report_in(second)
    assert (second["status"], second["warnings"]) == ("passed", [])
    for key in ("outputs", "checks", "params"):
        assert second[key] == first[key]
    assert list(second["metrics"].items()) == list(first["metrics"].items())


def test_the_lock_of_digits_gives_the_same_weights_after_the_project_has_moved(cli):
    Path("project").mkdir()
    for name in ("digits.yaml", "digits.csv"):
        shutil.copy(SPECS / "examples" / name, "project")
    cli("run project/digits.yaml --set width=4 --steps 25 --repeat 1 --out project/first")
    Path("project").rename("moved")
    cli("run moved/first/spec.lock.yaml --repeat 1 --out second")
    first, second = report_in("moved/first"), report_in("second")
    assert (second["warnings"], second["metrics"]) == ([], first["metrics"])
    assert (
        Path("second/weights.safetensors").read_bytes()
        == Path("moved/first/weights.safetensors").read_bytes()
    )


@pytest.mark.parametrize(("lengths", "flags"), [((3, 3, 3), ""), ((3, 5, 4), "--set size=1 --steps 1")])
def test_a_lock_of_folders_moves_with_them_or_alone(cli, lengths, flags):
    make_project(lengths)
    done = cli(f"run project/s.yaml {flags} --repeat 1 --out project/first")
    assert done.status == 0, done
    lock = yaml.safe_load(Path("project/first/spec.lock.yaml").read_text())
    assert lock["steps"] == ({"count": 1} if flags else {"epochs": 2})
    assert lock["tensors"]["x"]["data"] == {"files": "../takes [$$1]/*"}

    shutil.copytree("project/first", "alone")
    cli("run alone/spec.lock.yaml --repeat 1 --out second")
    assert_same_run("project/first", "second")

    Path("project").rename("moved")
    cli("run moved/first/spec.lock.yaml --repeat 1 --out third")
    assert_same_run("moved/first", "third")

    np.save("moved/held out/1.npy", np.load("moved/held out/1.npy") + 1)
    (warning,) = cli("run moved/first/spec.lock.yaml --repeat 1 --json").json["warnings"]
    assert "the set of files ../held out/*.npy of input 'x (validation)' differs" in warning


def identity(folder="project"):
    (job,) = jobs_of(Path(folder, "s.yaml"), Overrides())
    return input_hashes(spec := job.resolve()), fingerprint(spec, RunOptions())


def test_a_set_of_files_is_known_by_its_names_and_contents(cli):
    make_project()
    first = identity()
    shutil.copytree("project", "copy")
    write("copy/takes [$1]/notes.txt", "no data")
    assert identity("copy") == first
    Path("copy/takes [$1]/2.npy").rename("copy/takes [$1]/3.npy")
    np.save("project/takes [$1]/2.npy", np.ones(3, "f4"))
    others = first, identity(), identity("copy")
    assert len({hashes["x"] for hashes, _ in others}) == len({whole for _, whole in others}) == 3


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("epochs: 2", "epochs: 3"),
        ("shuffle: true", "shuffle: false"),
        ("[$size, 3]", "[$size, 4]"),
        ("held out/*.npy", "takes*/[02].npy"),
        ("{collect: true}", "{}"),
        ("metric: max", "metric: min"),
        ("every: 2", "every: 3"),
        ("at_least: 1", "at_least: 2"),
    ],
)
def test_a_fingerprint_follows_each_section(cli, before, after):
    make_project()
    first = identity()[1]
    write("project/s.yaml", FOLDERS.replace(before, after))
    assert identity()[1] != first


def test_an_input_takes_a_folder_without_batches(cli):
    make_project()
    write("s.yaml", "tensors: {x: {}, y: {}}", "operators: [y = sum(x)]")
    assert "18.0" in cli("run s.yaml --out first --input", "x=project/takes [$1]").out
    assert "18.0" in cli("run first/spec.lock.yaml").out
    assert "'project/*.png' matches no data file" in cli("run s.yaml --input x=project/*.png").err
