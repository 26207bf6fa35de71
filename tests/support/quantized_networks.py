"""Quantises a trained ResNet with ONNX Runtime's tools, and compares dynfuse's logits with ONNX Runtime's.

python -m tests.support.quantized_networks resnet50 FOLDER

FOLDER keeps the models, the photos and ONNX Runtime's results. With those, a later run needs only dynfuse.
"""

import argparse
import importlib.util
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

import dynfuse

#: Each form, with the type that ONNX Runtime recommends for its activations. Weights are int8.
FORMS = {"QDQ": "QInt8", "QOperator": "QUInt8"}
#: The samples that come with scikit-image.
PHOTOS = (
    *("astronaut.png", "brick.png", "camera.png", "chelsea.png", "clock_motion.png", "coffee.png"),
    *("coins.png", "grass.png", "hubble_deep_field.jpg", "motorcycle_left.png", "retina.jpg", "rocket.jpg"),
)
BATCH = 8
#: How ONNX Runtime is run.
MODES = {
    "unoptimised": {"optimized": False},
    "optimised": {"optimized": True},
    "optimised, precise": {"optimized": True, "precise": True},
}


def crops(count, seed):
    """Squares of 224 pixels, from random parts of the photos."""
    package = importlib.util.find_spec("skimage") or sys.exit("The photos are scikit-image's: install it.")
    random, squares = np.random.default_rng(seed), []
    for name in np.resize(PHOTOS, count):
        photo = Image.open(Path(package.origin).parent / "data" / name).convert("RGB")
        side = int(min(photo.size) * random.uniform(0.6, 1))
        left, top = (random.integers(size - side + 1) for size in photo.size)
        squares.append(photo.resize((224, 224), box=(left, top, left + side, top + side)))
    return np.stack(squares)


def normalized(pixels):
    images = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32)


def batches(images):
    return [{"x": images[start : start + BATCH]} for start in range(0, len(images), BATCH)]


def export(network, path):
    """timm's trained ResNet, with a symbolic batch."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch.nn import functional

    weights = load_file(hf_hub_download(f"timm/{network}.a1_in1k", "model.safetensors"))

    def conv_bn(x, conv, bn, stride):
        w = weights[f"{conv}.weight"]
        statistics = (weights[f"{bn}.{each}"] for each in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, w, None, stride, w.shape[-1] // 2), *statistics)

    def residual(x, at):
        is_deep = f"{at}.conv3.weight" in weights
        stride = 2 if at.endswith(".0") and at != "layer1.0" else 1
        first, *others = (1, stride, 1) if is_deep else (stride, 1)
        y = conv_bn(x, f"{at}.conv1", f"{at}.bn1", first)
        for number, step in enumerate(others, 2):
            y = conv_bn(y.relu(), f"{at}.conv{number}", f"{at}.bn{number}", step)
        if f"{at}.downsample.0.weight" in weights:
            x = conv_bn(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        return (y + x).relu()

    class ResNet(torch.nn.Module):
        def forward(self, x):
            x = functional.max_pool2d(conv_bn(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
            for at in sorted({name.split(".conv")[0] for name in weights if ".conv" in name}):
                x = residual(x, at)
            pooled = functional.adaptive_avg_pool2d(x, 1).flatten(1)
            return functional.linear(pooled, weights["fc.weight"], weights["fc.bias"])

    example, symbolic = (torch.zeros(2, 3, 224, 224),), ({0: "batch"},)
    options = {"output_names": ["logits"], "external_data": False, "verbose": False}
    torch.onnx.export(ResNet().eval(), example, path, dynamic_shapes=symbolic, **options)


def quantize(source, path, form, images):
    from onnxruntime import quantization

    feeds = iter(batches(images))
    quantization.quantize_static(
        source,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[FORMS[form]],
        per_channel=True,
    )


def in_onnx_runtime(path, images, optimized, precise=False):
    """Without VNNI, an x86 adds pairs of products in 16 bits, which saturate, unless it is `precise`."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", str(int(precise)))
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return np.concatenate([session.run(None, feed)[0] for feed in batches(images)])


def in_dynfuse(path, images, **options):
    pipeline = dynfuse.compile(path, **options)
    return np.concatenate([pipeline.run(feed)["logits"] for feed in batches(images)])


def distance(logits, others):
    return np.sqrt(np.mean((logits - others) ** 2))


def prepare(network, folder, count):
    """Writes the models, the photos to judge by, and last of all ONNX Runtime's logits."""
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / f"{network}_photos.npy", photos := crops(count, seed=1))
    export(network, source := folder / f"{network}.onnx")
    images = normalized(photos)
    results = {"f32": in_onnx_runtime(source, images, optimized=True)}
    for form in FORMS:
        quantize(source, path := folder / f"{network}_{form}.onnx", form, normalized(crops(48, seed=0)))
        results |= {f"{form} {mode}": in_onnx_runtime(path, images, **each) for mode, each in MODES.items()}
    np.savez(folder / f"{network}_onnxruntime.npz", **results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=["resnet18", "resnet50"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--form", choices=FORMS, help="by default, both")
    parser.add_argument("--photos", type=int, default=240, help="to judge by, if FOLDER has no results yet")
    parser.add_argument("--device")
    parser.add_argument("--target")
    given = parser.parse_args()
    if not (results := given.folder / f"{given.network}_onnxruntime.npz").exists():
        prepare(given.network, given.folder, given.photos)
    images, theirs = normalized(np.load(given.folder / f"{given.network}_photos.npy")), np.load(results)
    # Only the QDQ form, unoptimised, is computed in floats, where no sum can saturate.
    f32, plain = theirs["f32"], theirs["QDQ unoptimised"]
    allowed, errors = distance(theirs["QDQ optimised, precise"], plain), []

    print("Root mean square differences of logits, and the photos whose class is that of f32.")
    print(f"{'':30}{'from f32':>10}{'same class':>12}{'from QDQ unoptimised':>22}{'from dynfuse':>14}")
    for form in [given.form] if given.form else FORMS:
        path = given.folder / f"{given.network}_{form}.onnx"
        ours = in_dynfuse(path, images, device=given.device, target=given.target)
        for mode, logits in (
            {mode: theirs[f"{form} {mode}"] for mode in MODES} | {"in dynfuse": ours}
        ).items():
            same = f"{(logits.argmax(1) == f32.argmax(1)).sum()} of {len(f32)}"
            distances = f"{distance(logits, plain):22.4f}{distance(logits, ours):14.4f}"
            print(f"{f'{form} {mode}':30}{distance(logits, f32):10.4f}{same:>12}{distances}")
        errors.append(distance(ours, theirs[f"{form} optimised, precise"]))
    print(f"dynfuse is at most {max(errors):.5f} from ONNX Runtime, whose own runs are {allowed:.5f} apart.")
    return 0 if max(errors) <= allowed else 1


if __name__ == "__main__":
    sys.exit(main())
