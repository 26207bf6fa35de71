"""What tunings and locks store: tilings, by the names of problems. docs/architecture.md has the format."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

from dynfuse.kernels.code import CODE_FIELD, Configuration
from dynfuse.plan.model import Choice
from dynfuse.tuning import format1

if TYPE_CHECKING:
    from dynfuse.plan import Planner

_Value = TypeVar("_Value")


def records_of(choices: Mapping[str, Choice]) -> dict[str, dict[str, int]]:
    """One record for each problem, or one for each of its kernels if their tilings differ."""
    records: dict[str, Configuration] = {}
    for problem, alike in sorted(_by_problem(choices).items()):
        # What was chosen for a kernel supersedes an older record of its whole problem.
        tilings = {
            key: each.configuration for key, each in alike.items() if key != problem or len(alike) == 1
        }
        first, *others = tilings.values()
        records |= {problem: first} if all(each == first for each in others) else tilings
    return {name: dict(tiling) for name, tiling in records.items()}


def pinned_choices(planner: "Planner", *sources: Mapping[str, Choice]) -> dict[str, Choice]:
    """Stored choices of any format, by the keys of the planner's kernels. A later source wins."""

    def matched() -> dict[str, Choice]:
        choices: dict[str, Choice] = {}
        for stored in sources:
            choices |= format1.matched(stored, planner) | _matched(stored, planner.blueprints)
        return choices

    # Only a plan has the kernels that pack operands, since they depend on their readers' tilings.
    planner.plan(matched())
    return matched()


def _matched(stored: Mapping[str, Choice], keys: Iterable[str]) -> dict[str, Choice]:
    """A kernel with no record of its own takes the one at its position among its problem's, or the last."""
    records, choices = _by_problem(stored), {}
    for problem, kernels in _by_problem(dict.fromkeys(keys)).items():
        if alike := list(records.get(problem, {}).values()):
            for position, key in enumerate(kernels):
                choices[key] = stored.get(key, alike[min(position, len(alike) - 1)])
    return choices


def _by_problem(by_key: Mapping[str, _Value]) -> dict[str, dict[str, _Value]]:
    grouped: dict[str, dict[str, _Value]] = defaultdict(dict)
    for key, value in by_key.items():
        grouped[key.partition(CODE_FIELD)[0]][key] = value
    return grouped
