"""Plans a job without running it. With a target and no device, it opens none."""

from dynfuse.experiments.generation import Runnable
from dynfuse.experiments.jobs import Job, RunOptions
from dynfuse.experiments.records import Explanation
from dynfuse.experiments.run.execution import engine_for
from dynfuse.experiments.store.make_records import explain_model, explain_steps, kernel_sources
from dynfuse.models.plans import Plans
from dynfuse.pipeline import Engine, plan_without_device
from dynfuse.plan.model import Plan
from dynfuse.runtime import open_device
from dynfuse.spec import Spec
from dynfuse.target import Target, typical_target


def explain_job(job: Job, options: RunOptions) -> tuple[Explanation, dict[str, str]]:
    """With the kernels' sources, by `KernelRecord.source_file`."""
    runnable = job.generation(needs_prompts=False) if job.generates else job.resolve_to_explain()
    planner = _planner(runnable, options.for_run(runnable))

    def plan(spec: Spec) -> Plan:
        if isinstance(planner, Engine):
            return planner.plan(spec)
        return plan_without_device(spec, planner, tuning=options.tuning)

    if isinstance(runnable, Spec):
        plans = list(map(plan, runnable.distinct_steps))
        return (explanation := explain_steps(runnable, plans)), kernel_sources(explanation, plans)
    model = Plans(runnable.checkpoint, runnable.settings, planner, runnable.lock.model_dump(), builds=False)
    return explain_model(runnable, model, {name: plan(each.spec) for name, each in model.by_name.items()})


def _planner(runnable: Runnable, options: RunOptions) -> Engine | Target:
    if options.target and options.device is None:
        return typical_target(options.target)
    return engine_for(runnable, options, open_device(options.device))
