"""What PyTorch's exporter, and ONNX Runtime's optimiser and quantiser, really write."""

import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

import dynfuse
from tests.support.onnx_models import assert_agrees, expected, normal

pytestmark = pytest.mark.filterwarnings("ignore")

#: With all 8 bits in the weights, ONNX Runtime's sums saturate on a CPU that lacks VNNI.
SEVEN_BITS = {"reduce_range": True}


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*self.layers, *inputs)


def export(module, feed, path, **options):
    inputs = tuple(map(torch.from_numpy, feed.values()))
    options = {"dynamo": False, "opset_version": 18, "verbose": False, **options}
    torch.onnx.export(module.eval(), inputs, path, input_names=list(feed), **options)
    return path


def agrees(path, feed, operators, tolerance=1e-5):
    """`operators` are some that the model must have."""
    model = onnx.load(path)
    assert {node.op_type for node in model.graph.node} >= set(operators.split())
    assert_agrees(dynfuse.run_reference(path, feed), expected(model, feed), tolerance)


@pytest.fixture(autouse=True)
def _same_weights():
    torch.manual_seed(0)
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_for_any_length(cell, tmp_path):
    layer = getattr(nn, cell)(6, 8, num_layers=2, bidirectional=True, batch_first=True)
    axes = {"x": {0: "batch", 1: "length"}}
    path = export(layer, {"x": normal(1, 3, 6)}, tmp_path / "model.onnx", dynamic_axes=axes)
    agrees(path, {"x": normal(2, 7, 6)}, cell)


def put(x, rows, values):
    return x.index_put((rows, rows), values, accumulate=True).index_put((rows[:1],), values[0])


def spectrum(x):
    return torch.stft(x, 16, 4, 12, torch.hann_window(12), return_complex=True).abs()


@pytest.mark.parametrize(
    ("function", "feed", "operators"),
    [
        (nn.functional.grid_sample, {"x": normal(2, 3, 5, 4), "grid": normal(2, 3, 3, 2)}, "GridSample"),
        (put, {"x": normal(4, 4), "rows": np.int64([3, 0, 3]), "values": normal(3)}, "ScatterND"),
        (spectrum, {"x": normal(2, 64)}, "STFT"),
        (lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2), {"x": normal(2, 16)}, "DFT"),
    ],
)
def test_functions(function, feed, operators, tmp_path):
    agrees(export(Calling(function), feed, tmp_path / "model.onnx", dynamo=True), feed, operators)


class Summing(nn.Module):
    def forward(self, x):
        total, rows = torch.zeros_like(x[0]), []
        for step in range(x.size(0)):
            total = torch.tanh(total + x[step])
            rows.append(total)
        return torch.stack(rows)


def test_a_scripted_loop(tmp_path):
    module, axes = torch.jit.script(Summing()), {"x": {0: "length"}}
    path = export(module, {"x": normal(2, 3)}, tmp_path / "model.onnx", dynamic_axes=axes)
    agrees(path, {"x": normal(6, 3)}, "Loop")


TOKENS = {"input_ids": np.int64([[5, 9, 1, 30, 7], [2, 8, 4, 0, 0]])}
TOKENS |= {"attention_mask": np.sign(TOKENS["input_ids"]), "token_type_ids": TOKENS["input_ids"] % 2}


class Bert(nn.Module):
    """Spelt as the models are whose parts the optimiser knows."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(count, 32) for count in (40, 10, 2))
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)
        self.norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(3))
        self.register_buffer("positions", torch.arange(10)[None])
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter)

    def forward(self, ids, mask, kinds):
        def heads(x):
            return x.view(x.size(0), x.size(1), 2, 16).permute(0, 2, 1, 3)

        x = self.norms[0](self.words(ids) + self.kinds(kinds) + self.places(self.positions[:, : ids.size(1)]))
        scores = heads(self.q(x)) @ heads(self.k(x)).transpose(-1, -2) / 4
        weights = (scores + (1.0 - mask[:, None, None].float()) * -10000.0).softmax(-1)
        mixed = (weights @ heads(self.v(x))).permute(0, 2, 1, 3)
        x = self.norms[1](self.out(mixed.reshape(mixed.size(0), mixed.size(1), 32)) + x)
        return self.norms[2](self.down(nn.functional.gelu(self.up(x))) + x)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch.manual_seed(0)
    path, axes = tmp_path_factory.mktemp("bert") / "bert.onnx", {0: "batch", 1: "length"}
    return export(Bert(), TOKENS, path, dynamic_axes=dict.fromkeys(TOKENS, axes))


def with_graph_optimisations(source, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return path


def test_an_optimised_bert(bert, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    agrees(with_graph_optimisations(bert, tmp_path / "session.onnx"), TOKENS, "BiasGelu FusedMatMul")
    optimize_model(str(bert), num_heads=2, hidden_size=32, opt_level=0).save_model_to_file(
        str(path := tmp_path / "fused.onnx")
    )
    agrees(path, TOKENS, "Attention EmbedLayerNormalization SkipLayerNormalization BiasGelu")
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantized = tmp_path / "quantized.onnx"
    quantization.quantize_dynamic(path, quantized, extra_options=options, **SEVEN_BITS)
    agrees(quantized, TOKENS, "QAttention QEmbedLayerNormalization")


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_bert(bert, per_channel, tmp_path):
    quantization.quantize_dynamic(
        bert, path := tmp_path / "model.onnx", per_channel=per_channel, **SEVEN_BITS
    )
    agrees(path, TOKENS, "DynamicQuantizeLinear MatMulInteger")
    agrees(
        with_graph_optimisations(path, tmp_path / "fused.onnx"),
        TOKENS,
        "DynamicQuantizeMatMul MatMulIntegerToFloat",
    )


@pytest.mark.parametrize(
    ("form", "is_symmetric", "operators"),
    [
        ("QOperator", True, "MatMulNBits GatherBlockQuantized"),
        ("QOperator", False, "MatMulNBits"),
        ("QDQ", False, "DequantizeLinear"),
    ],
)
def test_a_bert_with_4_bit_weights(bert, form, is_symmetric, operators, tmp_path):
    options = {"quant_format": quantization.QuantFormat[form], "is_symmetric": is_symmetric}
    kinds = ("MatMul", "Gather")[: 1 + is_symmetric]
    quantizer = MatMulNBitsQuantizer(onnx.load(bert), block_size=16, op_types_to_quantize=kinds, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path := tmp_path / "model.onnx"))
    agrees(path, TOKENS, operators)


def test_a_dynamically_quantised_lstm(tmp_path):
    path = export(nn.LSTM(6, 8, bidirectional=True), feed := {"x": normal(4, 1, 6)}, tmp_path / "model.onnx")
    quantization.quantize_dynamic(path, path, per_channel=True, **SEVEN_BITS)
    agrees(path, feed, "DynamicQuantizeLSTM")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def classify(first, second, head, x):
    hidden = first(x).relu()
    hidden = torch.cat([hidden + second(hidden).sigmoid() * hidden, nn.functional.leaky_relu(hidden)], 1)
    return head(nn.functional.max_pool2d(hidden, 2).mean((2, 3)))


@pytest.mark.parametrize(
    ("form", "operators"), [("QDQ", "QuantizeLinear"), ("QOperator", "QLinearConv QLinearAdd QGemm")]
)
def test_a_statically_quantised_network(form, operators, tmp_path):
    layers = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1), nn.Linear(16, 5)
    path = export(Calling(classify, *layers), feed := {"x": normal(2, 3, 10, 10)}, tmp_path / "model.onnx")
    options = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True, **SEVEN_BITS}
    quantization.quantize_static(path, path, Calibration(feed), quantization.QuantFormat[form], **options)
    agrees(path, feed, operators)
