"""Reports of a GPU that isn't there: a real plan for it, with times that the test chooses."""

from dynfuse.experiments import records
from dynfuse.experiments.store.make_records import explain_steps, kernel_sources
from dynfuse.pipeline import plan_without_device
from dynfuse.target import TargetName, typical_target

CEILINGS = records.Ceilings(bytes_per_second=3e12, f32_flops=60e12, tensor_flops=800e12)
GPU = records.DeviceRecord(
    name="a Hopper GPU",
    type="gpu",
    platform="NVIDIA CUDA",
    driver="580",
    memory_bytes=80 << 30,
    compute_units=132,
    launcher="cuda",
    ceilings=CEILINGS,
)


def gpu_report(spec, time_of, run_us):
    """The report and its sources. `time_of` gives a kernel's microseconds."""
    plans = [plan_without_device(step, typical_target(TargetName.WGMMA)) for step in spec.distinct_steps]
    plan = explain_steps(spec, plans)
    kernels = [kernel.model_copy(update={"time_us": time_of(kernel)}) for kernel in plan.kernels]
    count = spec.steps.count
    report = records.Report(
        **dict(plan, kernels=kernels),
        status="passed",
        device=GPU,
        timing=records.Timing(median_us=run_us, samples_us=[run_us]),
        steps=records.StepTimes(taken=count, first_us=run_us / count, median_us=run_us / count),
        checks=[],
    )
    return report, kernel_sources(plan, plans)
