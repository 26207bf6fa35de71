"""Random graphs with run-time sizes. As a module, it lists the code that most often narrows their ranges."""

import argparse
import contextlib
import math
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.bounded import OpenSizeError, highest, run_time_size
from dynfuse.ir.expr import Tensor
from dynfuse.ir.ranges import Ranges
from dynfuse.ir.sizes import map_sizes
from dynfuse.plan import Planner
from dynfuse.target import TargetName, typical_target
from tests.support.random_graphs import MOST_ELEMENTS, RandomGraph
from tests.support.uncertainty import UnpredictableError, Value, results_of

_BOUNDS = [(2, 4), (2, 16), (5, 16), (5, 16), (17, 64), (17, 64), (65, 256), (257, 1024), (1025, 4096)]


class SizedGraph(RandomGraph):
    """Its shapes have run-time sizes. A move that needs the value of one is given up."""

    def _grow(self):
        bounds = {name: self.pick(_BOUNDS) for name in "abc"[: self.pick([1, 1, 2, 2, 3])]}
        sizes = {name: run_time_size(name, *each) for name, each in bounds.items()}
        self.ranges = Ranges(sizes, bounds, {name: self.random.randint(*x) for name, x in bounds.items()})
        #: How to draw each input again, at other sizes.
        self._recipes = {}
        super()._grow()

    def any_size(self):
        return self.pick(self.ranges.sizes.values()) if self.chance(0.3) else super().any_size()

    def any_shape(self):
        while True:
            shape = list(super().any_shape() or [1])
            shape[self.pick([0, *range(len(shape))])] = self.pick(self.ranges.sizes.values())
            if highest(math.prod(shape)) <= MOST_ELEMENTS:
                return tuple(shape)

    def attempt(self, move, x):
        with contextlib.suppress(OpenSizeError):
            super().attempt(move, x)

    def fresh(self, shape, dtype, constant=None, low=None, high=None):
        if highest(math.prod(shape)) > MOST_ELEMENTS:
            raise UnpredictableError
        recipe = list(shape), dtype, low, high
        array = self._array(*map_sizes(self.ranges.real, recipe))
        if recipe == map_sizes(self.ranges.real, recipe):
            return self.given(array, dtype, constant)
        name = f"sized{len(self._recipes)}"
        self._sketch.builder.add_input(Tensor(name, tuple(shape), dtype))
        self._recipes[name], self.arrays[name] = recipe, array.astype(dtype.numpy)
        self.values[name] = Value.of(self.arrays[name], dtype)
        return name

    def _real(self, graph):
        return RangedGraph(graph).at(self.ranges)

    def other_ranges(self):
        """Its own sizes, both ends of the ranges, and some between."""
        bounds = self.ranges.first_bounds
        choices = (min, max, self.pick, *[lambda each: self.random.randint(*each)] * 2)
        values = [self.ranges.values, *({name: each(x) for name, x in bounds.items()} for each in choices)]
        return [Ranges(self.ranges.sizes, bounds, each) for each in values]

    def sample(self, ranges):
        """The arrays and the values at other sizes, or None if those data have no one right answer."""
        graph = RangedGraph(self.graph).at(ranges)
        arrays = dict(self.arrays)
        for name, recipe in self._recipes.items() if ranges.values != self.ranges.values else ():
            arrays[name] = self._array(*map_sizes(ranges.real, recipe)).astype(recipe[1].numpy)
        values = {name: Value.of(array, graph.tensors[name].dtype) for name, array in arrays.items()}
        try:
            for operation in graph.operations_for(graph.outputs):
                values |= results_of(graph, operation, values, self.noise)
        except UnpredictableError:
            return None
        return graph, arrays, values


def within_ranges(ranged, ranges, make, questions=None):
    """What `make` gives for the widest ranges that it can serve, and those ranges."""
    while True:
        if "made" not in ranged.open_questions:
            try:
                ranged.open_questions["made"] = make(ranged.graph)
            except OpenSizeError as error:
                ranged.open_questions["made"] = error
        if not isinstance(made := ranged.open_questions["made"], OpenSizeError):
            return made, ranges
        if questions is not None:
            questions.append(made)
        ranged, ranges = ranged.narrowed(ranges, made)


def place_of(error):
    """The line that asked."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(each for each in reversed(frames) if Path(each.filename).stem not in ("bounded", "sizes"))
    return f"{frame.filename.rpartition('dynfuse/')[2]}:{frame.lineno}  {frame.line[:110]}"


def _plan(target, graph):
    return Planner(graph, target).plan()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="the number of graphs")
    parser.add_argument(
        "--targets", default="cpu,portable,mma,wgmma", help="the graphs take turns among these"
    )
    options = parser.parse_args()
    targets, places, seeds, whole = options.targets.split(","), Counter(), {}, 0
    for seed in range(options.first, options.first + options.count):
        draw, target = SizedGraph(seed), typical_target(TargetName(targets[seed % len(targets)]))
        questions = []
        try:
            within_ranges(RangedGraph(draw.graph), draw.ranges, partial(_plan, target), questions)
        except Exception:
            print(f"seed {seed} on {target.name}: {traceback.format_exc(limit=-3)}")
        whole += not questions
        for place in set(map(place_of, questions)):
            places[place] += 1
            seeds[place] = seed
    for place, count in places.most_common():
        print(f"{count:4} (seed {seeds[place]}) {place}")
    print(f"{whole} of {options.count} graphs have one plan for their whole ranges")


if __name__ == "__main__":
    main()
