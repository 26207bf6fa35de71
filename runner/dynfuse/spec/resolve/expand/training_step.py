"""Expands `train`: one `grad` of the loss, the clipping, and a call of the optimiser for each weight."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import DType
from dynfuse.ir.expr import Tensor
from dynfuse.ops import OPERATORS
from dynfuse.spec.language.constant_expressions import Params, constant, show
from dynfuse.spec.resolve.expand.calls import Expander
from dynfuse.spec.resolve.expand.draft_graph import DraftGraph, Operand
from dynfuse.spec.resolve.expand.scheduler import Resumable
from dynfuse.spec.resolve.training import PREFIX, Training

#: What `clip_grad_norm_` adds to the norm.
_NORM_EPS = 1e-6


class TrainingStep:
    def __init__(self, draft: DraftGraph, training: Training, params: Params) -> None:
        self._draft = draft
        self._training = training
        self._expander = Expander(draft, training.blocks, params)
        self._location = training.node.location

    def expand(self) -> Resumable[None]:
        """It runs after the spec's own statements, when the trainable tensors are known."""
        fields = self._training.fields
        loss = yield from self._scalar(fields.loss, "loss")
        weights = self._weights(loss)
        names = [f"{PREFIX}gradient/{weight.name}" for weight in weights]
        operands = [loss.name, *(weight.name for weight in weights)]
        yield from self._draft.add_operation(
            f"{PREFIX}gradient", OPERATORS["grad"](), operands, names, None, self._location
        )
        gradients = {}
        for weight, name in zip(weights, names, strict=True):
            gradients[weight] = yield from self._cast(name, weight.dtype.computed)
        if fields.clip is not None:
            gradients = yield from self._clipped(gradients, fields.clip)
        rate = yield from self._learning_rate()
        for weight, gradient in gradients.items():
            yield from self._update(weight, gradient, rate)

    def _scalar(self, name: str, key: str) -> Resumable[Tensor]:
        tensor = yield from self._draft.tensor(name, self._training.node.nearest(key).location)
        if not tensor.dtype.is_float or tensor.size != 1:
            cause = (
                f"'{key}' must be a float of one element, but '{name}' is {tensor.dtype}{list(tensor.shape)}"
            )
            raise self._training.refusal(cause, key)
        return tensor

    def _weights(self, loss: Tensor) -> list[Tensor]:
        tensors, trainable = self._draft.tensors, self._draft.trainable
        if not trainable:
            raise self._training.refusal(
                "no tensor is trainable; say 'trainable: true' on a tensor, or list patterns under the"
                " weights' 'trainable'"
            )
        reached = {loss.name}
        for operation in reversed(self._draft.operations):
            if operation.operator.name != "stop_gradient" and not reached.isdisjoint(operation.outputs):
                reached.update(name for name in operation.reads if tensors[name].dtype.is_float)
        self._draft.refuse_untrained(reached)
        return [tensors[name] for name in trainable]

    def _clipped(self, gradients: Mapping[Tensor, str], most: float) -> Resumable[dict[Tensor, str]]:
        dtype = DType.F64 if any(weight.dtype is DType.F64 for weight in gradients) else DType.F32
        sums = []
        for weight, gradient in gradients.items():
            squares = yield from self._add(f"squares/{weight.name}", "mul", gradient, gradient)
            total = yield from self._add(f"sum_of_squares/{weight.name}", "sum", squares)
            sums.append((yield from self._cast(total, dtype)))
        # In pairs, so that the expression stays shallow however many tensors there are.
        for position in range(len(gradients) - 1):
            sums.append((yield from self._add(f"total/{position}", "add", *sums[2 * position :][:2])))
        norm = yield from self._add("gradient_norm", "sqrt", sums[-1])
        divisor = yield from self._add("clip/divisor", "add", norm, _NORM_EPS)
        ratio = yield from self._add("clip/ratio", "div", most, divisor)
        factor = yield from self._add("clip/factor", "minimum", ratio, 1)
        clipped = {}
        for weight, gradient in gradients.items():
            own_factor = yield from self._cast(factor, weight.dtype.computed)
            clipped[weight] = yield from self._add(f"clipped/{weight.name}", "mul", gradient, own_factor)
        return clipped

    def _learning_rate(self) -> Resumable[Any]:
        """None, a number, or the name of a tensor of rank 0."""
        rate = self._training.fields.lr
        if isinstance(rate, str) and not self._draft.is_known(rate):
            with suppress(SpecError):
                rate = constant(rate)
        if isinstance(rate, str):
            tensor = yield from self._scalar(rate, "lr")
            return (yield from self._add("lr", "reshape", tensor.name, shape=[]))
        if rate is not None and not (type(rate) in (int, float) and 0 <= rate < float("inf")):
            cause = f"'lr' must be a finite number of at least 0, or a tensor's name, not {show(rate)}"
            raise self._training.refusal(cause, "lr")
        return rate

    def _update(self, weight: Tensor, gradient: str, rate: Any) -> Resumable[None]:
        """The optimiser sees a 16-bit weight in f32, which can hold the square of a small gradient."""
        training, dtype = self._training, weight.dtype.computed
        params = dict(training.params)
        if rate is not None:
            params["lr"] = (yield from self._cast(rate, dtype)) if isinstance(rate, str) else rate
        wide = Tensor((yield from self._cast(weight.name, dtype)), weight.shape, dtype)
        name = f"{PREFIX}{training.optimizer.name}/{weight.name}"
        yield [self._expander.optimizer_call(training.optimizer, wide, gradient, params, name, training.node)]
        new = yield from self._draft.tensor(name, self._location)
        if new.shape != weight.shape or new.dtype not in (dtype, weight.dtype):
            raise training.refusal(
                f"'{weight.name}' is {weight.dtype}{list(weight.shape)}, but the optimizer"
                f" '{training.optimizer.name}' makes it {new.dtype}{list(new.shape)}",
                "optimizer",
            )
        self._draft.set_next(weight.name, (yield from self._cast(name, weight.dtype)))

    def _cast(self, name: str, dtype: DType) -> Resumable[str]:
        if self._draft.tensors[name].dtype is dtype:
            return name
        result = f"{dtype}/{name.removeprefix(PREFIX)}"
        if PREFIX + result not in self._draft.tensors:
            yield from self._add(result, "cast", name, to=dtype)
        return PREFIX + result

    def _add(self, result: str, operator: str, *inputs: Operand, **attributes: object) -> Resumable[str]:
        name = PREFIX + result
        yield from self._draft.add_operation(
            name, OPERATORS[operator](**attributes), inputs, [name], None, self._location
        )
        return name
