from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import dynfuse
from dynfuse.spec.yaml_writer import write_yaml
from tests.support.commands import report_in
from tests.support.specs import load, read, reading, refusal

GREY = np.uint8([[0, 100, 200], [50, 150, 255]])
DEEP = np.random.default_rng(0).integers(0, 2**16, (2, 3, 4), np.uint16)
#: What a viewer does to the stored pixels.
TURNS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: np.fliplr(np.rot90(pixels, -1)),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.fliplr(np.rot90(pixels)),
    8: np.rot90,
}


def rgb(samples):
    samples = np.atleast_3d(samples)
    return samples[..., [0, 1, 2] if samples.shape[-1] > 2 else [0, 0, 0]]


def save_tiff(samples, orientation=1, planar=False, **options):
    channels = samples.shape[-1]
    if channels > 1:
        options["planarconfig"] = "separate" if planar else "contig"
    tifffile.imwrite(
        "a.tif",
        np.moveaxis(samples, -1, 0) if planar else samples,
        photometric="rgb" if channels > 2 else "minisblack",
        extrasamples=["unassalpha"] if channels % 2 == 0 else None,
        extratags=[(ExifTags.Base.Orientation, "H", 1, orientation)],
        **options,
    )
    return "a.tif"


def save_png(samples):
    Path("a.png").write_bytes(pytest.importorskip("imagecodecs").png_encode(samples.copy()))
    return "a.png"


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


@pytest.mark.parametrize("file", ["a.PNG", "a.tiff"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_every_mode_becomes_upright_rgb(file, mode):
    grey = np.uint8([[0, 255, 255], [0, 0, 255]]) if mode == "1" else GREY
    for orientation, turn in TURNS.items():
        stored = Image.fromarray(grey).convert(mode)
        stored.save(file, "TIFF" if mode == "CMYK" else None, exif=exif(orientation))
        np.testing.assert_array_equal(read(file), rgb(turn(grey)), strict=True)


@pytest.mark.parametrize("orientation", TURNS)
def test_deep_images_are_upright(orientation):
    turn = TURNS[orientation]
    Image.fromarray(DEEP[..., 0]).save("a.png", exif=exif(orientation))
    np.testing.assert_array_equal(read("a.png", "u16"), rgb(turn(DEEP[..., 0])))
    np.testing.assert_array_equal(read(save_tiff(DEEP, orientation), "u16"), rgb(turn(DEEP)))
    np.testing.assert_array_equal(load(reading("a.tif")).load("x"), rgb(turn(DEEP)) >> 8)


@pytest.mark.parametrize("save", [save_png, save_tiff])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bits_are_kept_by_an_integer_dtype_and_otherwise_cut_with_a_warning(save, channels):
    file, wanted = save(DEEP[..., :channels]), rgb(DEEP[..., :channels])
    for dtype in ("u16", "i32"):
        np.testing.assert_array_equal(read(file, dtype), wanted)
    for dtype in (None, "u8", "i16", "f32"):
        spec = load(reading(file, dtype))
        np.testing.assert_array_equal(spec.load("x"), wanted >> 8)
        assert "declare 'dtype: u16'" in spec.warnings[0]


@pytest.mark.parametrize("options", [{"planar": True}, {"byteorder": ">"}, {"compression": "lzw"}])
def test_layouts_of_a_tiff(options):
    if "compression" in options:
        pytest.importorskip("imagecodecs")
    np.testing.assert_array_equal(read(save_tiff(DEEP, **options), "u16"), rgb(DEEP))


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32", "float16", "float32", "float64"])
@pytest.mark.parametrize("channels", [1, 3])
def test_signed_wide_and_float_tiffs_keep_their_values(dtype, channels):
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    samples = np.array([[[limits.min] * channels, [3] * channels, [limits.max] * channels]], dtype)
    got = read(save_tiff(samples), dtype if dtype == "int16" else None)
    np.testing.assert_array_equal(got, rgb(samples), strict=True)
    if dtype != "int16":
        assert "would change" in refusal(reading("a.tif", "u8")).cause


def test_netpbm_samples_are_not_stretched():
    Path("a.pgm").write_bytes(b"P2 2 1 4095\n7 4095\n")
    Path("a.ppm").write_bytes(b"P6 3 2 65535\n" + rgb(DEEP).astype(">u2").tobytes())
    Path("b.ppm").write_bytes(b"P6 3 2 255\n" + rgb(GREY).tobytes())
    assert read("a.pgm", "u16")[0, :, 0].tolist() == [7, 4095]
    np.testing.assert_array_equal(read("a.ppm", "u16"), rgb(DEEP))
    np.testing.assert_array_equal(read("b.ppm"), rgb(GREY))
    assert "16 bits" in load(reading("a.ppm")).warnings[0]


def test_pages_and_channels_are_not_dropped_but_thumbnails_are():
    page = Image.fromarray(GREY)
    page.save("stack.tif", save_all=True, append_images=[page, page])
    assert "3 pages" in refusal(reading("stack.tif")).cause
    tifffile.imwrite("bands.tif", DEEP, photometric="minisblack", planarconfig="contig", extrasamples=[0] * 3)
    assert "4 channels" in refusal(reading("bands.tif")).cause
    with tifffile.TiffWriter("scan.tif") as file:
        file.write(GREY)
        file.write(GREY[:1, :1], subfiletype=1)
    np.testing.assert_array_equal(read("scan.tif"), rgb(GREY))


@pytest.mark.parametrize("file", ["a.gif", "a.png", "a.webp"])
def test_an_animation_gives_its_first_frame_with_a_warning(file):
    Image.fromarray(GREY).save(file, save_all=True, append_images=[Image.fromarray(~GREY)], lossless=True)
    spec = load(reading(file))
    np.testing.assert_array_equal(spec.load("x"), rgb(GREY))
    assert "first of its 2 frames" in spec.warnings[0]


def test_a_phone_photo_with_a_preview():
    photo, preview = Image.new("RGB", (3, 2), "white"), Image.new("RGB", (1, 1))
    photo.save("a.jpg", "MPO", save_all=True, append_images=[preview], exif=exif(6))
    np.testing.assert_array_equal(read("a.jpg"), np.full((3, 2, 3), 255))


def test_a_warning_reaches_python_and_the_command_line(cli):
    spec = reading(save_tiff(DEEP))
    for call in (dynfuse.run_reference, lambda spec: dynfuse.compile(spec, device="cpu").run()):
        with pytest.warns(UserWarning, match="cut to 8"):
            call(spec)
    Path("s.yaml").write_text(write_yaml(spec))
    for command in ("explain s.yaml", "run s.yaml --repeat 1 --out run"):
        done = cli(command)
        assert "cut to 8" in done.out + done.err
    assert "cut to 8" in report_in("run")["warnings"][0]
