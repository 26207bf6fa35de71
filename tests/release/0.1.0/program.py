"""Uses every documented name, argument, flag and variable. It is run in an empty folder, and never edited."""

import contextlib
import io
import json
import os
import sys
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pyopencl.array
import pytest

import dynfuse
from dynfuse import Binding, DeviceError, DynfuseError, Pipeline, SpecError, compile, run_reference
from dynfuse.onnx import Backend

os.environ["DYNFUSE_DEVICE"] = "cpu"
os.environ["DYNFUSE_CACHE_DIR"] = str(Path("cache").absolute())

SPEC = {
    "params": {"rows": 2, "factor": 2},
    "tensors": {
        "x": {"shape": ["$rows", 4], "dtype": "f32", "data": {"fill": 1}},
        "w": {"shape": [4], "dtype": "f32", "constant": True, "data": {"fill": 1}},
        "y": {"memory": "core"},
    },
    "operators": ["scaled = x * $factor", "y = scaled + w"],
}
x, w = np.arange(8, dtype="f4").reshape(2, 4), np.float32([1, 0, 1, 0])
Path("double.yaml").write_text(json.dumps(SPEC))
np.save("x.npy", x)


def command(line, status=0):
    """What the installed program prints."""
    sys.argv = line.split()
    (program,) = entry_points(group="console_scripts", name=sys.argv[0])
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert program.load()() == status, line
    return json.loads(printed.getvalue()) if "--json" in line else printed.getvalue()


# The command line

assert command("dynfuse --version").startswith("dynfuse ")
assert "explain" in command("dynfuse --help") and "--resume" in command("dynfuse-run -h")
assert "cpu" in [device["type"] for device in command("dynfuse devices --json")]
command("dynfuse init")
command("dynfuse init other.yaml")
assert Path("spec.yaml").read_text() == Path("other.yaml").read_text()

shared = "--set factor=3 --input x=x.npy --keep scaled --no-fuse --device cpu --target portable"
report = command(
    f"dynfuse-run double.yaml {shared} --check --tune --save-tuning tuning.json --repeat 2 --out first --json"
)
assert (report["status"], report["target"], len(report["timing"]["samples_us"])) == ("passed", "portable", 2)
assert (np.load("first/outputs.npz")["scaled"] == 3 * x).all()
assert {"report.json", "report.html", "spec.lock.yaml", "kernels"} <= {
    path.name for path in Path("first").iterdir()
}
assert any(Path("cache").iterdir())

plan = command(f"dynfuse explain double.yaml {shared} --tuning tuning.json --source --json")
assert [kernel["origin"] for kernel in plan["kernels"]] == ["file", "file"]
assert list(plan["sources"]) == [kernel["source_file"] for kernel in plan["kernels"]]

command(f"dynfuse run double.yaml {shared} --tuning tuning.json --no-save --out second")
assert not Path("second/outputs.npz").exists()
compared = command("dynfuse compare first second --rtol 0 --atol 0 --max-slowdown 1e9% --json")
assert compared["status"] == "passed"

sweep = "dynfuse-run double.yaml --sweep factor=2,3 --out sweep"
command(sweep)
assert "2 runs had finished" in command(f"{sweep} --resume --cluster local")
assert Path("sweep/summary.csv").is_file() and Path("sweep/summary.html").is_file()
command("dynfuse compare sweep/double/factor=2 sweep/double/factor=3", status=1)
refusal = command("dynfuse-run double.yaml --set nothing=1 --json", status=2)
assert (refusal["status"], set(refusal["error"])) == ("error", {"cause", "file", "line", "column"})
command("dynfuse-run double.yaml --device no-such-device --json", status=3)

# Specs as tests

Path("specs").mkdir()
Path("specs/golden.yaml").write_text(json.dumps(SPEC | {"expect": {"tensors": {"y": {"file": "y.npy"}}}}))
command("dynfuse-run specs --update-expected")
assert (np.load("specs/y.npy") == 3).all() and Path("outputs/golden").is_dir()
Path("pytest.ini").write_text("[pytest]\ndynfuse_specs = specs\n")
assert pytest.main(["-q", "specs", "--dynfuse-device", "cpu", "--dynfuse-target", "cpu"]) == 0

# Python

wanted = run_reference(spec=SPEC, inputs={"x": x}, params={"factor": 3}, constants={"w": w})["y"]
assert (wanted == 3 * x + w).all()
assert (dynfuse.run_reference("double.yaml", {"x": x}, {"factor": 3})["y"] == 3 * x + 1).all()
assert (dynfuse.compile(Path("double.yaml"), {"factor": 3}, "cpu").run()["y"] == 4).all()

pipeline = compile(
    spec=SPEC,
    params={"factor": 3},
    device="cpu",
    constants={"w": w},
    target="portable",
    fuse=False,
    tune=True,
    tuning="tuning.json",
)
assert isinstance(pipeline, Pipeline) and (pipeline.run(inputs={"x": x})["y"] == wanted).all()

y = pyopencl.array.empty(pipeline.queue, x.shape, x.dtype)
binding = pipeline.bind(inputs={"x": pyopencl.array.to_device(pipeline.queue, x)}, outputs={"y": y})
assert isinstance(binding, Binding)
binding.launch()
binding.wait()
assert (y.get() == wanted).all() and (binding.outputs()["y"] == wanted).all()
binding.update(inputs={"x": -x})
binding.launch()
assert (binding.outputs(on_device=True)["y"].get() == w - 3 * x).all()

Path("bad.yaml").write_text("tensors: {y: {}}\noperators: [y = nothing]\n")
with pytest.raises(SpecError) as caught:
    compile("bad.yaml")
error, place = caught.value, caught.value.location
assert "nothing" in error.cause and (place.file, place.line, place.column) == ("bad.yaml", 2, 17)
with pytest.raises(DeviceError):
    compile(SPEC, device=99)
assert issubclass(SpecError, DynfuseError) and issubclass(DeviceError, DynfuseError)

# ONNX

model = onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 18]> g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }'
)
onnx.save(model, "model.onnx")
assert (compile("model.onnx").run({"x": x})["y"] == -x).all()
(negated,) = Backend.prepare(model, device="CPU", target="cpu", fuse=True, tune=False).run([x])
assert (negated == -x).all() and dynfuse.onnx.Backend is Backend
command("dynfuse import model.onnx -o imported.yaml --precision f16 --set n=2")
command("dynfuse import model.onnx --output imported.yaml --precision f16 --set n=2")
assert run_reference("imported.yaml", {"x": x})["y"].dtype == np.float16
command("dynfuse-run model.onnx --input x=x.npy --out imported")
assert (np.load("imported/outputs.npz")["y"] == -x).all()
