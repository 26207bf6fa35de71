import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageFile

from dynfuse import SpecError
from dynfuse.spec import Definition
from tests.support.specs import document, load, read, refusal, with_operators

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def stacking(files, dtype=None, shape=None, **fields):
    declared = {"dtype": dtype, "shape": shape, "data": {"files": files, **fields}}
    return with_operators("y = x", tensors={"x": declared})


def stacked(files, *declared, **fields):
    return load(stacking(files, *declared, **fields)).load("x")


def placed(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


def picture(name, pixels=PIXELS, orientation=None):
    exif = Image.Exif()
    exif[274] = orientation or 1
    Image.fromarray(pixels).save(placed(name), **({"exif": exif} if orientation else {}))
    return name


def numbered(*names):
    for number, name in enumerate(names):
        with Path(placed(name)).open("wb") as file:
            np.save(file, np.float32(number))


def test_a_real_folder_gives_its_photos_as_each_is_read_alone():
    folder, sideways = "trip [2024]", PIXELS.swapaxes(0, 1)
    photos = [
        picture(f"{folder}/A.JPG"),
        picture(f"{folder}/b grey.png", PIXELS[..., 0]),
        picture(f"{folder}/c.jpg", sideways, 6),
        picture(f"{folder}/d.png", sideways, 8),
        picture(f"{folder}/e.webp", sideways, 5),
        picture(f"{folder}/f.png", np.dstack([PIXELS, PIXELS[..., 0]])),
        *(picture(f"{folder}/g.{suffix}") for suffix in ("bmp", "gif", "ppm", "tif")),
    ]
    for litter in (".DS_Store", "._A.JPG", "Thumbs.db", "notes.txt", "labels.csv", "old.jpg/a.jpg"):
        Path(placed(f"{folder}/{litter}")).write_text("litter")
    wanted = np.stack([read(photo) for photo in photos])
    for name in (folder, f"{folder}/", f"{folder}/*", str(Path(folder, "*.*").absolute())):
        np.testing.assert_array_equal(stacked(name), wanted, strict=True)
    np.testing.assert_array_equal(stacked(f"{folder}/*.jpg", "f32"), wanted[[0, 2]].astype("f4"), strict=True)
    assert stacked(folder, "u8", [10, 4, 6, 4])[5, ..., 3].tolist() == PIXELS[..., 0].tolist()


@pytest.mark.parametrize(
    ("glob", "wanted"),
    [
        ("d", [0, 1, 2]),
        ("d/*/*.npy", [3, 4]),
        ("d/**/*.npy", [0, 1, 2, 3, 4, 5]),
        ("d/[2-9]*", [1]),
        ("d/a[1].npy", [2]),
        ("./d/cat/../?.npy", [1]),
    ],
)
def test_files_come_in_the_order_of_their_names(glob, wanted):
    names = "10.npy", "2.NPY", "a[1].npy", "cat/z.npy", "dog/a.npy", "dog/old/a.npy", ".cache/a.npy"
    numbered(*(f"d/{name}" for name in names))
    assert stacked(glob).tolist() == wanted


def test_each_file_is_read_with_the_key_the_columns_or_the_rate():
    for number, rate in enumerate((8000, 16000)):
        np.savez(f"{number}.npz", a=[number], b=[9])
        Path(f"{number}.csv").write_text(f"name,age\nAda,{number}\n")
        soundfile.write(f"{number}.{('wav', 'flac')[number]}", np.zeros(rate // 100), rate)
    assert stacked("*.npz", key="a").tolist() == stacked("*.csv", columns="age").tolist() == [[0], [1]]
    assert stacked("*.[wf]*", rate=4000).shape == (2, 40, 1)
    cause = "'0.wav' has 8000 frames a second, but '1.flac' has 16000 frames a second; give a 'rate'"
    assert cause in refusal(stacking("*.[wf]*")).cause


def test_arrays_of_several_dtypes_get_one_that_holds_them():
    np.save("a.npy", np.int8([1]))
    np.save("b.npy", np.float64([0.1]))
    np.testing.assert_array_equal(stacked("*.npy"), [[1], [0.1]], strict=True)
    assert "'b.npy': its f64 data cannot be converted to i8" in refusal(stacking("*.npy", "i8")).cause


def test_shapes_that_differ_are_known_without_decoding(monkeypatch):
    picture("a.png"), picture("b.jpg", PIXELS[:, :5]), picture("c.jpg")
    with monkeypatch.context() as patched:
        patched.delattr(ImageFile.ImageFile, "load")
        patched.delattr(Image.Image, "load")
        spec = load(stacking("."))
    source = spec.source("x")
    examples = source.examples(spec.inputs["x"].tensor)
    assert (source.shape, source.varying_axes, examples.is_array) == ((3, 4, 6, 3), (2,), False)
    assert examples.shape_of(1) == (4, 5, 3)
    assert examples.take(np.array([1])).tolist() == [read("b.jpg").tolist()]
    assert examples.take(np.array([2, 0])).tolist() == [read("c.jpg").tolist(), PIXELS.tolist()]
    assert "'a.png' is [4, 6, 3], but 'b.jpg' is [4, 5, 3]" in refusal(stacking(".")).cause
    batched = {**stacking("."), "batches": {"of": "x", "size": 2}}
    assert "'size' must be 1: 'a.png' is [4, 6, 3], but 'b.jpg'" in refusal(batched).cause


def cut_off(name):
    path = Path(picture(name, np.tile(PIXELS, (20, 20, 1))))
    path.write_bytes(path.read_bytes()[:-40])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda: cut_off("d/b.jpg"), "cannot read 'd/b.jpg': it is cut off"),
        (lambda: cut_off("d/b.png"), "cannot read 'd/b.png': it is cut off"),
        (lambda: Path("d/b.jpg").touch(), "cannot read 'd/b.jpg'"),
        (lambda: Path("d/b.jpg").symlink_to("gone"), "cannot read 'd/b.jpg': No such file"),
        (lambda: Path("d/b.HEIC").touch(), "cannot read 'd/b.HEIC': .heic files are not supported"),
        (
            lambda: picture("d/b.png", np.ones((4, 6), "u2")),
            "has samples of u8, but 'd/b.png' has samples of u16",
        ),
        (lambda: numbered("d/b.npy"), "both images, such as 'a.png', and arrays, such as 'b.npy'"),
    ],
)
def test_a_file_that_does_not_belong_is_refused_before_any_is_loaded(spoil, cause):
    picture("d/a.png")
    spoil()
    with pytest.raises(SpecError, match="tensor 'x'") as caught:
        load(stacking("d"))
    assert cause in caught.value.cause


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (stacking("d/*.png"), "'d/*.png' matches no data file in"),
        (stacking("e/*.png"), "there is no such folder as"),
        (stacking("d/*.txt"), "only others such as 'notes.txt'"),
        (stacking("d"), "write 'd/**/*'"),
        (stacking("d/cat"), "'d/cat/a.npy' has the rank 0, but 'd/cat/b.npy' has the rank 1"),
        (stacking("d/cat/b*", shape=[2, 1]), "the files of 'd/cat/b*' make it [1, 1]"),
        (stacking("d/cat", rate=8000), "'rate' is for sound files"),
        (stacking("hf://owner/repository/*.png"), "must be on this computer"),
        (with_operators("y = x", tensors={"x": {"data": {"file": "d/*.npy"}}}), "use 'files'"),
    ],
)
def test_refusals(source, cause):
    numbered("d/cat/a.npy", "d/notes.txt")
    np.save("d/cat/b.npy", [1])
    assert cause in refusal(source).cause


@pytest.mark.parametrize("change", [lambda path: os.utime(path, (0, 0)), Path.unlink])
def test_a_file_that_changes_during_a_run_is_an_error(change):
    numbered("a.npy", "b.npy")
    spec = load(stacking("*.npy"))
    examples = spec.source("x").examples(spec.inputs["x"].tensor)
    change(Path("b.npy"))
    assert examples.take(np.array([0])).tolist() == [0]
    with pytest.raises(SpecError, match=r"tensor 'x': .*'b\.npy'"):
        examples.take(np.array([1]))


@pytest.mark.parametrize(("name", "wanted"), [("d", [0, 1]), ("d/b*", [1]), ("one[1].npy", [7])])
def test_an_input_takes_a_glob_or_a_folder_and_gives_a_param_its_value(name, wanted):
    numbered("d/a.npy", "d/b.npy")
    np.save("one[1].npy", [7])
    definition = Definition(document({**stacking("gone/*.npy", shape=["$n"]), "params": {"n": None}}))
    assert definition.resolve({"x": definition.file_source("x", name)}).load("x").tolist() == wanted
    assert load({**stacking("d", shape=["$n"]), "params": {"n": None}}).params["n"] == 2
