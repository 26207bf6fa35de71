"""Real networks from the Hugging Face hub, against ONNX Runtime and PyTorch. `-s` shows the figures."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

import dynfuse
from dynfuse.cli.app import main, run_main
from dynfuse.graph import Stage
from dynfuse.pipeline import Resolver, plan_without_device
from dynfuse.spec import Definition, read_document
from dynfuse.target import TargetName, typical_target
from tests.support.onnx_models import expected
from tests.support.operator_cases import sample

pytestmark = pytest.mark.networks

EXAMPLES = Path(__file__).parents[2] / "specs" / "examples"


def compare(model, folder, cases, most_kernels):
    """`cases` pair inputs with the one output wanted."""
    path = folder / "imported.yaml"
    assert main(["import", str(model), "-o", str(path)]) == 0
    pipeline, resolver = dynfuse.compile(path, device="cpu"), Resolver(Definition(read_document(path)))
    for inputs, wanted in cases:
        (got,) = pipeline.run(inputs).values()
        plan = plan_without_device(resolver.resolve(inputs), typical_target(TargetName.CPU))
        kernels, error = len(plan.stage_kernels(Stage.RUN)), abs(got - wanted).max()
        print(f"{list(got.shape)}: greatest error {error:.1e}, in {kernels} kernels")
        assert got.shape == wanted.shape and error <= 1e-3 and kernels <= most_kernels


def minilm(name="model"):
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


def sentences(path, *lengths):
    """Inputs, and ONNX Runtime's output."""
    mask = (np.arange(lengths[0]) < np.array(lengths)[:, None]).astype(np.int64)
    ids = np.random.RandomState(0).randint(1000, 30000, mask.shape)
    inputs = {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": mask * 0}
    return inputs, expected(onnx.load(path), inputs)["last_hidden_state"]


def test_minilm_at_two_shapes(tmp_path):
    compare(path := minilm(), tmp_path, [sentences(path, 16, 9), sentences(path, 37, 20, 1)], 50)


def test_minilm_with_4_bit_weights(tmp_path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(minilm()), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path := tmp_path / "model.onnx"))
    compare(path, tmp_path, [sentences(path, 37, 20, 1)], 60)


def test_the_8_bit_minilm_loses_no_more_than_in_onnx_runtime():
    """It rounds its activations, so one that is beside a tie changes all later roundings."""
    path = minilm("model_quantized")
    (inputs, exact), (_, theirs) = sentences(minilm(), 128, 70), sentences(path, 128, 70)
    (ours,) = dynfuse.compile(path, device="cpu").run(inputs).values()
    our_loss, their_loss = (np.sqrt(np.mean((each - exact) ** 2)) for each in (ours, theirs))
    print(f"root mean square error against f32: {our_loss:.4f}, and {their_loss:.4f} in ONNX Runtime")
    assert our_loss <= 1.1 * their_loss


def compare_with_torch(network, call, x, folder, most_kernels):
    torch = pytest.importorskip("torch")

    class Wrapper(torch.nn.Module):
        def forward(self, x):
            return call(self.network, x)

    model, path, tensor = Wrapper(), folder / "model.onnx", torch.from_numpy(x)
    model.network = network
    symbolic = {0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"}
    torch.onnx.export(
        model.eval(), (tensor,), path, input_names=["x"], dynamic_shapes=(symbolic,), verbose=False
    )
    with torch.no_grad():
        compare(path, folder, [({"x": x}, model(tensor).numpy())], most_kernels)


def test_resnet50(tmp_path):
    network = pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True)
    compare_with_torch(network, lambda network, x: network(x), sample(2, 3, 224, 224), tmp_path, 60)


def test_vit(tmp_path):
    kind = pytest.importorskip("transformers").AutoModelForImageClassification
    network = kind.from_pretrained("google/vit-base-patch16-224")
    compare_with_torch(network, lambda network, x: network(x).logits, sample(2, 3, 224, 224), tmp_path, 100)


def test_distilgpt2(tmp_path):
    network = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2"
    )
    ids = np.random.RandomState(0).randint(0, 50257, (2, 19))
    compare_with_torch(network, lambda network, x: network(x, use_cache=False).logits, ids, tmp_path, 50)


def test_the_embedding_example(tmp_path):
    assert run_main([str(EXAMPLES / "minilm.yaml"), "--device", "cpu", "--out", str(tmp_path)]) == 0
    pytest.importorskip("tokenizers")
    example = runpy.run_path(str(EXAMPLES / "minilm.py"))
    with np.load(tmp_path / "outputs.npz") as saved:
        np.testing.assert_allclose(
            example["embed"](example["SENTENCES"])["embeddings"], saved["embeddings"], atol=1e-5
        )
