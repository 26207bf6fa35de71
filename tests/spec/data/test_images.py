import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from tests.support.commands import write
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


def on_white(samples, white=65535):
    if samples.shape[-1] % 2:
        return rgb(samples)
    return np.rint(white - (white - rgb(samples).astype(float)) * samples[..., -1:] / white).astype(
        samples.dtype
    )


def save_tiff(samples, orientation=1, planar=False, grey="minisblack", alpha="unassalpha", **options):
    channels = samples.shape[-1]
    if channels > 1:
        options["planarconfig"] = "separate" if planar else "contig"
    tifffile.imwrite(
        "a.tif",
        np.moveaxis(samples, -1, 0) if planar else samples,
        photometric="rgb" if channels > 2 else grey,
        extrasamples=[alpha] if channels % 2 == 0 else None,
        extratags=[(ExifTags.Base.Orientation, "H", 1, orientation)],
        **options,
    )
    return "a.tif"


def save_png_rows(rows, width, bits, colour_type=0, *others):
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", width, len(rows), bits, colour_type),
        *others,
        b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND",
    ]
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return "a.png"


def save_png(samples, *chunks):
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[samples.shape[-1]]
    rows = [row.astype(">u2").tobytes() for row in samples]
    return save_png_rows(rows, samples.shape[1], 16, colour_type, *chunks)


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
    for file in (
        save_png(DEEP, b"eXIf" + exif(orientation).tobytes().removeprefix(b"Exif\0\0")),
        save_tiff(DEEP, orientation),
    ):
        np.testing.assert_array_equal(read(file), on_white(turn(DEEP)))


@pytest.mark.parametrize("save", [save_png, save_tiff])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bits_keep_their_values_or_are_refused(save, channels):
    file, wanted = save(DEEP[..., :channels]), on_white(DEEP[..., :channels])
    np.testing.assert_array_equal(read(file), wanted, strict=True)
    for dtype in ("i32", "f32"):
        np.testing.assert_array_equal(read(file, dtype), wanted)
    for dtype in ("u8", "i16", "f16"):
        assert f"u16 data cannot be converted to {dtype}" in refusal(reading(file, dtype)).cause
    alpha = np.full((2, 3), 65535) if channels % 2 else DEEP[..., channels - 1]
    np.testing.assert_array_equal(read(file, shape=[2, 3, 4]), np.dstack([rgb(DEEP[..., :channels]), alpha]))


@pytest.mark.parametrize("file", ["a.png", "a.tif", "a.webp"])
def test_transparency_is_laid_on_white_unless_the_shape_has_four_channels(file):
    pixels = np.uint8([[[0, 0, 0, 0], [0, 100, 250, 51], [1, 2, 3, 255]]])
    Image.fromarray(pixels).save(file, lossless=True, exact=True)
    assert read(file).tolist() == [[[255, 255, 255], [204, 224, 254], [1, 2, 3]]]
    np.testing.assert_array_equal(read(file, shape=[1, 3, 4]), pixels, strict=True)
    assert load(reading(file) | {"expect": {"tensors": {"y": {"file": file}}}}).expected("y").shape == (
        1,
        3,
        3,
    )
    spec = load(reading(file, shape=[1, 3, 4]) | {"expect": {"tensors": {"y": {"file": file}}}})
    np.testing.assert_array_equal(spec.expected("y"), pixels)


@pytest.mark.parametrize(("file", "mode"), [("a.gif", "P"), ("a.png", "P"), ("a.png", "L")])
def test_a_transparent_colour(file, mode):
    Image.fromarray(GREY).convert(mode).save(file, transparency=100)
    np.testing.assert_array_equal(read(file), rgb(np.where(GREY == 100, 255, GREY)))


@pytest.mark.parametrize(
    ("bits", "row", "wanted"),
    [
        (1, "40", [0, 255, 0]),
        (2, "18", [0, 255, 170]),
        (4, "0120", [0, 255, 34]),
        (16, "000000010002", [0, 65535, 2]),
    ],
)
def test_a_transparent_level_of_grey_at_other_depths(bits, row, wanted):
    file = save_png_rows([bytes.fromhex(row)], 3, bits, 0, b"tRNS\0\1")
    assert read(file)[0, :, 0].tolist() == wanted
    assert (read(file, shape=[1, 3, 4])[0, :, 3] > 0).tolist() == [True, False, True]


def test_a_transparent_colour_of_16_bits_must_match_in_every_byte():
    samples = np.uint16([[[256, 2, 3], [257, 2, 3], [256, 2, 259]]])
    file = save_png(samples, b"tRNS" + samples[0, 0].astype(">u2").tobytes())
    assert read(file, shape=[1, 3, 4])[0, :, 3].tolist() == [0, 65535, 65535]


def test_a_deep_png_with_a_wrong_checksum_is_refused():
    content = bytearray(Path(save_png(DEEP)).read_bytes())
    content[-13] ^= 1
    Path("a.png").write_bytes(content)
    assert "damaged" in refusal(reading("a.png")).cause


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1)])
def test_premultiplied_colours(dtype, white):
    file = save_tiff(
        np.array(np.array([[[0, 0, 0, 0], [0, 1, 1, 1]]]) * white / 5, dtype), alpha="assocalpha"
    )
    np.testing.assert_allclose(read(file) / white, [[[1, 1, 1], [0.8, 1, 1]]], rtol=1e-6)
    np.testing.assert_allclose(read(file, shape=[1, 2, 4])[0, 1] / white, [0, 1, 1, 0.2], rtol=1e-6)


def test_a_file_on_the_command_line_follows_the_channels_of_the_shape(cli):
    save_png(DEEP)
    write(
        "s.yaml",
        "params: {h: null, w: null, c: 4}",
        "tensors: {x: {shape: [$h, $w, $c]}, y: {}}",
        "operators: [y = x]",
    )
    for spec in ("s.yaml --input x=a.png", "o/spec.lock.yaml"):
        assert cli(f"run {spec} --repeat 1 --out o").status == 0
        np.testing.assert_array_equal(np.load("o/outputs.npz")["y"], DEEP, strict=True)


@pytest.mark.parametrize(("dtype", "bits"), [("u1", 8), ("u2", 12), ("u2", 16), ("u4", 32)])
def test_a_tiff_whose_zero_is_white(dtype, bits):
    white = 2**bits - 1
    if bits == 12:
        # Two samples in three bytes, which tifffile can read but not always write.
        save_tiff(np.uint16([[[0xF0FF], [0]]]), grey="miniswhite", byteorder=">")
        with tifffile.TiffFile("a.tif", mode="r+") as file:
            file.pages.first.tags["BitsPerSample"].overwrite(12)
            file.filehandle.seek(file.pages.first.dataoffsets[0])
            file.filehandle.write(bytes.fromhex("001fff"))
    else:
        save_tiff(np.array([[[1], [white]]], dtype), grey="miniswhite")
    assert read("a.tif")[0, :, 0].tolist() == [white - 1, 0]


def test_deep_samples_that_have_no_plain_colour_are_refused():
    assert "its zero is white" in refusal(reading(save_tiff(np.float32([[[1]]]), grey="miniswhite"))).cause
    tifffile.imwrite("a.tif", DEEP, photometric="separated")
    assert "16-bit SEPARATED samples; save it as RGB" in refusal(reading("a.tif")).cause


@pytest.mark.parametrize("options", [{"planar": True}, {"byteorder": ">"}, {"compression": "zlib"}])
def test_layouts_of_a_tiff(options):
    np.testing.assert_array_equal(read(save_tiff(DEEP, **options)), on_white(DEEP))


@pytest.mark.parametrize("byteorder", ["<", ">"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bits_with_lzw_need_no_extra(channels, byteorder, monkeypatch):
    samples = DEEP[..., :channels]
    file = save_tiff(samples, orientation=6, compression="lzw", predictor=True, byteorder=byteorder)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    np.testing.assert_array_equal(read(file), on_white(TURNS[6](samples)), strict=True)


@pytest.mark.parametrize(
    ("dtype", "options", "cause"),
    [
        ("u2", {"compression": "zstd"}, "16-bit samples with ZSTD compression"),
        ("u2", {"compression": "lzw", "planar": True}, "16-bit samples with LZW compression"),
        ("f4", {"compression": "zlib", "predictor": True}, "32-bit samples with the FLOATINGPOINT predictor"),
    ],
)
def test_a_rare_tiff_names_the_extra_that_reads_it(dtype, options, cause, monkeypatch):
    file = save_tiff(samples := DEEP[..., :3].astype(dtype), **options)
    np.testing.assert_array_equal(read(file), samples, strict=True)
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert f"{cause} need the tiff extra" in refusal(reading(file)).cause


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "uint32", "float16", "float32", "float64"])
@pytest.mark.parametrize("channels", [1, 3])
def test_signed_wide_and_float_tiffs_keep_their_values(dtype, channels):
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    samples = np.array([[[limits.min] * channels, [3] * channels, [limits.max] * channels]], dtype)
    got = read(
        save_tiff(samples),
    )
    np.testing.assert_array_equal(got, rgb(samples), strict=True)
    assert "would change" in refusal(reading("a.tif", "u8")).cause


def test_netpbm_samples_are_not_stretched():
    Path("a.pgm").write_bytes(b"P2 2 1 4095\n7 4095\n")
    Path("a.ppm").write_bytes(b"P6 3 2 65535\n" + rgb(DEEP).astype(">u2").tobytes())
    Path("b.ppm").write_bytes(b"P6 3 2 255\n" + rgb(GREY).tobytes())
    assert read("a.pgm", "u16")[0, :, 0].tolist() == [7, 4095]
    np.testing.assert_array_equal(read("a.ppm"), rgb(DEEP))
    np.testing.assert_array_equal(read("b.ppm"), rgb(GREY))


def test_pages_and_channels_are_not_dropped_but_thumbnails_are():
    page = Image.fromarray(GREY)
    page.save("stack.tif", save_all=True, append_images=[page, page])
    assert "3 pages" in refusal(reading("stack.tif")).cause
    tifffile.imwrite("bands.tif", DEEP, photometric="minisblack", planarconfig="contig", extrasamples=[0] * 3)
    assert "4 channels" in refusal(reading("bands.tif")).cause
    assert "4 channels" in refusal(reading(save_tiff(DEEP.astype(np.uint8), alpha="unspecified"))).cause
    tifffile.imwrite("imagej.tif", np.stack([GREY.T] * 5), imagej=True, truncate=True)
    assert "5 pages" in refusal(reading("imagej.tif")).cause
    with tifffile.TiffWriter("masked.tif") as file:
        file.write(GREY)
        file.write(GREY > 0, photometric="mask", subfiletype=4)
    assert "transparency is a page of its own" in refusal(reading("masked.tif")).cause
    with tifffile.TiffWriter("scan.tif") as file:
        file.write(GREY)
        file.write(GREY[:1, :1], subfiletype=1)
    np.testing.assert_array_equal(read("scan.tif"), rgb(GREY))


@pytest.mark.parametrize("file", ["a.gif", "a.png", "a.webp"])
def test_an_animation_is_refused(file):
    Image.fromarray(GREY).save(file, save_all=True, append_images=[Image.fromarray(~GREY)], lossless=True)
    assert "it has 2 frames" in refusal(reading(file)).cause


def test_a_phone_photo_with_a_preview():
    photo, preview = Image.new("RGB", (3, 2), "white"), Image.new("RGB", (1, 1))
    photo.save("a.jpg", "MPO", save_all=True, append_images=[preview], exif=exif(6))
    np.testing.assert_array_equal(read("a.jpg"), np.full((3, 2, 3), 255))
