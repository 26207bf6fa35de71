"""The weights that a model of fewer bits really multiplies by, for the decoder that judges its tokens."""

from dataclasses import replace

from torch import Tensor

from benchmarks.rows.samples import as_tensor
from dynfuse.models.plans import RowPlan
from dynfuse.ops.quantization import Quantized


def rounded_weights(plan: RowPlan) -> dict[str, Tensor]:
    """By their names in the checkpoint. The device rounds them, since NumPy would take many minutes."""
    spec, graph = plan.spec, plan.spec.graph
    writers = {name: each for each in graph.operations for name in each.outputs}
    # A calibrated weight is divided by its columns' factors before it is rounded.
    sources = {
        each.outputs[0]: writers[each.reads[0]].reads if each.reads[0] in writers else each.reads
        for each in graph.operations
        if isinstance(each.operator, Quantized) and each.operator.bits < 16
    }
    results = {weight: name for name, (weight, *_) in sources.items()}
    if not (outputs := tuple(results.values())):
        return {}
    rounding = replace(
        graph, operations=tuple(graph.operations_for(outputs)), inputs=(), states={}, outputs=outputs
    )
    stepper = plan._engine.stepper()
    stepper.start(replace(spec.with_graph(rounding), outputs=outputs, states={}), {})
    stepper.run(1)
    weights = {}
    for weight, name in results.items():
        weights[weight] = as_tensor(stepper.result(name))
        for factors in sources[name][1:]:
            weights[weight] = weights[weight].float() * as_tensor(spec.load(factors))
    return weights
