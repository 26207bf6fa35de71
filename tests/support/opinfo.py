"""Judges the torch.compile backend by PyTorch's own operator database.

python -m tests.support.opinfo > docs/pytorch-coverage.md    # a few samples of every entry
python -m tests.support.opinfo --samples 1000 sort topk       # all the samples of some
python -m tests.support.opinfo --dynamic sort topk            # with run-time sizes
python -m tests.support.opinfo --gradients sort topk          # only their gradients
"""

import argparse
import logging
import multiprocessing
import random
import re
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.utils._pytree import tree_leaves, tree_map_only

from dynfuse.torch.lowering import UnsupportedError

DTYPES = {"f32": torch.float32, "f16": torch.float16, "i64": torch.int64, "bool": torch.bool}
SAMPLES, GRADIENT_SAMPLES = 3, 2
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
#: PyTorch leaves open which of equal elements these point to.
_SELECTIONS = ("topk", "kthvalue", "median", "nanmedian")
UNTRACEABLE = "torch.compile itself cannot trace a sample"
NO_SAMPLES = "it has no sample in these dtypes on a CPU"
ILL_CONDITIONED = "a sample misses the tolerance, though it is nearer to the f64 result than eager mode is"
NO_GRADIENT = "it has no gradient in f32 on a CPU"
#: Common entries whose other samples pass, by the refusal that they meet.
_ONE_ARGUMENT_LACKING = {
    ("nn.functional.embedding", "`aten.embedding_renorm`"): "max_norm",
}

_PAGE = """\
# PyTorch coverage

<!-- Generated: python -m tests.support.opinfo > docs/pytorch-coverage.md -->

Of the {total} entries in PyTorch {version}'s OpInfo database, **{passed} pass** through
[the backend](pytorch.md) in strict mode, on a CPU. None gives a wrong result.

Each entry is tried in whichever of f32, f16, i64 and bool PyTorch supports for it. It gets {samples} samples
in each dtype, drawn with a fixed seed, and passes only if all of them do. The results are cloned, so that
views are computed too.

A result must have the same shape and dtype as in eager mode, and integers must be equal. A float must be
close to the value `x` that eager mode computes, either in that dtype or in f64. It may differ by
`2e-5 * (1 + |x|)` in f32, and by `2e-3 * (1 + |x|)` in f16.

The backend must also refuse the inputs that OpInfo lists as errors. A few of those are excused, because the
error is already lost when PyTorch traces them.

## Entries that pass

{names}

## The others

An entry is listed here if even one of its samples is refused, so it may still work with other arguments.
Outside strict mode, whatever dynfuse refuses runs in PyTorch.

| why | entries |
|---|---|
{rows}
"""

_GRADIENTS = """
## Gradients

PyTorch can differentiate {total} of the entries in f32 on a CPU. **{passed} have right gradients** through
the backend in strict mode, so dynfuse runs both their forward and their backward graph. None has wrong ones.

Each entry gets {samples} samples in f32, drawn with a fixed seed, and passes only if all of them do. Every
result is weighted by random numbers, and the gradient of each input is compared with that of eager mode's
autograd, within the same tolerance as a result. Both start from one seed, so dropout drops the same elements.

### Entries with right gradients

{names}

### Entries whose gradients are refused

| why | entries |
|---|---|
{rows}
"""


@cache
def entries():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal import common_methods_invocations as database
        from torch.testing._internal import common_utils
    # For each list of samples, it reads the source of the whole stack, to find a test of PyTorch's own.
    common_utils.extract_test_fn = lambda: None
    # It seeds the generator in a way that can't be traced, so `_evaluated` does that instead.
    database.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)
    return {entry.full_name: entry for entry in database.op_db}


def _samples(entry, dtype, count, gradients):
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", dtype, requires_grad=gradients))
    return random.Random(f"{entry.full_name} {dtype}").sample(samples, min(count, len(samples)))


def _copied(arguments):
    """With their strides, so that a tensor with gaps keeps them."""
    return tree_map_only(
        torch.Tensor, lambda x: x.detach().__deepcopy__({}).requires_grad_(x.requires_grad), arguments
    )


def _widened(arguments):
    arguments = tree_map_only(torch.dtype, lambda x: torch.float64 if x.is_floating_point else x, arguments)
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, arguments)


def _evaluated(function, arguments, gradients):
    """Its results, or else the gradients of its inputs."""
    arguments = _copied(arguments)
    torch.manual_seed(0)
    results = tree_leaves(function(*arguments))
    if not gradients:
        return results
    inputs, results = (
        [x for x in tree_leaves(each) if getattr(x, "requires_grad", False)] for each in (arguments, results)
    )
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in results]
    assert results, "no result has a gradient"
    return torch.autograd.grad(results, inputs, weights, materialize_grads=True)


def _is_close(got, wanted):
    if not got.is_floating_point():
        return got == wanted
    tolerance = _TOLERANCES[got.dtype]
    return torch.isclose(got.double(), wanted.to(got.dtype).double(), tolerance, tolerance, equal_nan=True)


def _compare(entry, arguments, results, wanted, exact):
    """None if they agree. A wrong result is raised."""
    reason = None
    assert len(results) == len(wanted), f"{len(results)} results, not {len(wanted)}"
    for place, (got, eager) in enumerate(zip(results, wanted, strict=True)):
        if not isinstance(eager, torch.Tensor):
            assert got == eager, f"{got}, not {eager}"
            continue
        assert (got.shape, got.dtype) == (eager.shape, eager.dtype), f"{got!r}, not {eager!r}"
        if entry.name in _SELECTIONS and not got.is_floating_point() and place:
            assert _points_to(arguments[0], got, results[0]), (
                f"the positions {got} are not those of the values"
            )
        elif "empty" not in entry.name and not (is_close := _is_close(got, eager)).all():
            is_close |= _is_close(got, truth := exact()[place])
            is_wrong = ~is_close
            if got.is_floating_point():
                is_wrong &= ~((got - truth).abs() < (eager - truth).abs())
            assert not is_wrong.any(), f"result {place} has {got[is_wrong][:4]}, not {eager[is_wrong][:4]}"
            reason = reason if is_close.all() else ILL_CONDITIONED
    return reason


def _points_to(x, positions, values):
    x = torch.atleast_1d(x)
    for axis in range(x.dim()):
        shape = [-1 if each == axis else size for each, size in enumerate(x.shape)]
        try:
            if _is_close(x.gather(axis, positions.reshape(shape)), values.reshape(shape)).all():
                return True
        except RuntimeError:
            continue
    return not values.numel()


def _sample_refusal(entry, sample, dynamic, gradients):
    operator, arguments = entry.get_op(), (sample.input, sample.args, sample.kwargs)

    def function(x, args, kwargs):
        return tree_map_only(torch.Tensor, torch.clone, operator(x, *args, **kwargs))

    def compiled(**settings):
        torch.compiler.reset()
        fast = torch.compile(function, fullgraph=True, dynamic=dynamic, **settings)
        return _evaluated(fast, arguments, gradients)

    try:
        wanted = _evaluated(function, arguments, gradients)
    except (RuntimeError, AssertionError):
        return NO_SAMPLES
    try:
        results = compiled(backend="dynfuse", options={"strict": True})
    except Exception as error:
        if isinstance(cause := getattr(error, "inner_exception", error), UnsupportedError):
            return re.sub(
                r"^dynfuse cannot run (\S+): (it has no such operator)?", r"`\1` ", cause.cause
            ).strip()
        try:
            compiled(backend="aot_eager")
        except (TorchDynamoException, RuntimeError, AssertionError):
            return UNTRACEABLE
        raise
    return _compare(
        entry, arguments, results, wanted, lambda: _evaluated(function, _widened(arguments), gradients)
    )


def _check_errors(entry):
    """What eager mode refuses, the backend must refuse too, unless tracing alone has lost the error."""

    def is_refused(sample, backend=None):
        def function(x, args, kwargs):
            return entry.get_op()(x, *args, **kwargs)

        torch.compiler.reset()
        run = torch.compile(function, backend=backend, fullgraph=True, dynamic=False) if backend else function
        try:
            run(*_copied((sample.input, sample.args, sample.kwargs)))
        except Exception:
            return True
        return False

    for error in entry.error_inputs("cpu") if entry.error_inputs_func else ():
        if is_refused(sample := error.sample_input) and not is_refused(sample, "dynfuse"):
            assert not is_refused(sample, "aot_eager"), (
                f"{entry.full_name} lacks the error {error.error_regex}"
            )


def refusal(name, count=SAMPLES, dtypes=DTYPES, dynamic=False, gradients=False):
    """None if the entry passes. A wrong result or a crash is raised, even after a refusal."""
    entry, reasons, has_run = entries()[name], [], False
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)  # It logs each error.
    if not gradients:
        with warnings.catch_warnings(action="ignore"):
            _check_errors(entry)
    for label in dtypes:
        is_supported = entry.supports_dtype(DTYPES[label], "cpu")
        for sample in _samples(entry, DTYPES[label], count, gradients) if is_supported else ():
            try:
                with warnings.catch_warnings(action="ignore"):
                    reason = _sample_refusal(entry, sample, dynamic, gradients)
            except Exception as error:
                error.add_note(f"{name} in {label}: {sample.summary()}")
                raise
            has_run |= reason is None
            if reason not in (None, NO_SAMPLES):
                reasons.append(reason)
    return reasons[0] if reasons else None if has_run else NO_SAMPLES


def gradient_refusal(name, count=GRADIENT_SAMPLES, dynamic=False):
    entry = entries()[name]
    if not (entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")):
        return NO_GRADIENT
    reason = refusal(name, count, ["f32"], dynamic, gradients=True)
    return NO_GRADIENT if reason == NO_SAMPLES else reason


def _grouped(name, reason):
    if argument := _ONE_ARGUMENT_LACKING.get((name, reason)):
        return f"the operator works, but not with `{argument}`"
    if "no dtype for torch.complex" in reason or "is complex" in reason:
        return "complex numbers"
    if "sparse" in reason:
        return "sparse tensors"
    if reason.endswith("`"):
        return "dynfuse lacks an ATen operator that a sample needs"
    return reason.replace("` ", "`: ")


def section(template, refusals, samples):
    refusals = {name: reason for name, reason in refusals.items() if reason != NO_GRADIENT}
    groups = defaultdict(list)
    for name, reason in sorted(refusals.items()):
        groups[reason and _grouped(name, reason)].append(f"`{name}`")
    passed = groups.pop(None, [])
    return template.format(
        total=len(refusals),
        version=torch.__version__.rpartition(".")[0],
        passed=len(passed),
        samples=samples,
        names=" ".join(passed),
        rows="\n".join(f"| {reason} | {' '.join(names)} |" for reason, names in sorted(groups.items())),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="entries; by default, all")
    parser.add_argument("--samples", type=int, help="for each entry and dtype")
    parser.add_argument("--processes", type=int, default=multiprocessing.cpu_count())
    parser.add_argument("--dynamic", action="store_true", help="make the sizes and integers symbolic")
    parser.add_argument("--gradients", action="store_true", help="check only gradients")
    given = parser.parse_args()
    names = given.names or list(entries())
    sweeps = [] if given.gradients else [(_PAGE, refusal, SAMPLES)]
    sweeps += [(_GRADIENTS, gradient_refusal, GRADIENT_SAMPLES)]
    with ProcessPoolExecutor(given.processes, multiprocessing.get_context("spawn")) as pool:
        for template, check, usual in sweeps:
            count, refusals = given.samples or usual, {}
            reasons = pool.map(partial(check, count=count, dynamic=given.dynamic), names)
            for name, reason in zip(names, reasons, strict=True):
                refusals[name] = reason
                print(f"{name}: {reason or 'passed'}", file=sys.stderr)
            print(section(template, refusals, count), end="")


if __name__ == "__main__":
    main()
