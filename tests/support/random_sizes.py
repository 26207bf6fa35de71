"""Random graphs with run-time sizes. As a module, it lists the code that most often narrows their ranges."""

import argparse
import contextlib
import math
import traceback
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dynfuse.errors import SpecError
from dynfuse.graph import Number
from dynfuse.graph.ranged import RangedGraph
from dynfuse.ir.bounded import OpenSizeError, at_most, highest, run_time_size
from dynfuse.ir.expr import Tensor
from dynfuse.ir.ranges import Ranges
from dynfuse.ir.sizes import is_symbolic, map_sizes
from dynfuse.ops import as_tuple
from dynfuse.plan import Planner
from dynfuse.target import TargetName, typical_target
from tests.support.random_decoders import FLOATS
from tests.support.random_graphs import MOST_ELEMENTS, RandomGraph
from tests.support.random_moves import attend, attend_with_offset, convolve, linear, move, need, pool, resize
from tests.support.random_weights import MOST_WEIGHTS
from tests.support.uncertainty import UnpredictableError, Value, results_of

_BOUNDS = [(2, 4), (2, 16), (5, 16), (5, 16), (17, 64), (17, 64), (65, 256), (257, 1024), (1025, 4096)]


#: Beside the others, these start from the shapes that most often have run-time sizes.
MOVES = dict(RandomGraph.moves)


@move(25, MOVES)
def on_images(draw, x):
    batch, height, width = (draw.pick([draw.pick(draw.ranges.sizes.values()), each]) for each in (1, 7, 16))
    channels = draw.pick([1, 3, 3, 4, 8, 16, 24, 32])
    shape = draw.pick([(batch, height, width, channels), (batch, channels, height, width)])
    draw.pick([convolve, convolve, pool, resize])(draw, draw.fresh(shape, draw.any_dtype()))


@move(10, MOVES)
def on_sequences(draw, x):
    length = draw.pick(draw.ranges.sizes.values())
    shape = draw.or_sized(draw.pick([1, 2])), draw.pick([1, 2, 4]), length, draw.pick([8, 16, 24, 32, 64])
    draw.pick([attend, attend, attend_with_offset, linear])(draw, draw.fresh(shape, draw.pick(FLOATS)))


class SizedGraph(RandomGraph):
    """Its shapes, attributes and numbers have run-time sizes. A move that would narrow them is given up."""

    moves = MOVES

    def _grow(self):
        bounds = {name: self.pick(_BOUNDS) for name in "abc"[: self.pick([1, 1, 2, 2, 3])]}
        sizes = {name: run_time_size(name, *each) for name, each in bounds.items()}
        self.ranges = Ranges(sizes, bounds, {name: self.random.randint(*x) for name, x in bounds.items()})
        if self.ranges.values["a"] % 5 == 0:
            # Its range starts at 1. These graphs are not kept from narrowing it.
            self.ranges = replace(self.ranges.with_invariant("a", bounds["a"][1]), invariant=frozenset())
        #: How to draw each input again, at other sizes.
        self._recipes = {}
        super()._grow()

    def any_size(self):
        return self.pick(self.ranges.sizes.values()) if self.chance(0.3) else super().any_size()

    def or_sized(self, plain, *forms):
        size = self.pick(self.ranges.sizes.values())
        return self.pick([size, *(form(size) for form in forms)]) if self.chance(0.3) else plain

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
        def make(shape, real):
            return self._array(shape, dtype, *map_sizes(real, [low, high]))

        return self.made(make, shape, dtype, constant, depends_on=[low, high])

    def made(self, make, shape, dtype, constant=None, depends_on=()):
        need(at_most(math.prod(shape), MOST_WEIGHTS))

        def recipe(ranges, arrays):
            def real(each):
                return arrays[each] if isinstance(each, str) else ranges.real(each)

            return np.asarray(make(tuple(map(real, shape)), real)).astype(dtype.numpy)

        array = recipe(self.ranges, self.arrays)
        if not (is_symbolic([shape, depends_on]) or any(each in depends_on for each in self._recipes)):
            return self.given(array, dtype, constant)
        name = f"sized{len(self._recipes)}"
        self._sketch.builder.add_input(Tensor(name, tuple(shape), dtype))
        self._recipes[name], self.arrays[name], self.values[name] = recipe, array, Value.of(array, dtype)
        return name

    def _real(self, graph):
        return RangedGraph(graph).at(self.ranges)

    def other_ranges(self):
        """Its own sizes, both ends of the ranges, some between, and some that are 0 or 1."""
        bounds = self.ranges.first_bounds
        choices = (min, max, self.pick, *[lambda each: self.random.randint(*each)] * 2)
        values = [self.ranges.values, *({name: each(x) for name, x in bounds.items()} for each in choices)]
        small = [{**self.ranges.values, self.pick(bounds): size} for size in (0, 1)]
        return [
            *(Ranges(self.ranges.sizes, bounds, each) for each in values),
            *(Ranges(each, bounds, each) for each in small),
        ]

    def sample(self, ranges):
        """The graph, arrays and values at other sizes, or None if there is no one right answer there."""
        # Outside the ranges, the operators may refuse the sizes, or the indices that were drawn for them.
        refusals = () if ranges.are_open else (SpecError, ValueError, ZeroDivisionError)
        with contextlib.suppress(UnpredictableError, *refusals):
            graph, arrays = RangedGraph(self.graph).at(ranges), dict(self.arrays)
            need(ranges.are_open or _is_well_formed(graph))
            for name, recipe in self._recipes.items() if ranges.values != self.ranges.values else ():
                arrays[name] = recipe(ranges, arrays)
            values = {name: Value.of(array, graph.tensors[name].dtype) for name, array in arrays.items()}
            for operation in graph.operations_for(graph.outputs):
                values |= results_of(graph, operation, values, self.noise)
            need(all(np.isfinite(values[name].array).all() for name in self.finite & values.keys()))
            return graph, arrays, values
        return None


def _is_well_formed(graph):
    """Whether its attributes are valid, and its shapes are those that its operators give."""
    for operation in graph.operations_for(graph.outputs):
        operator = operation.operator
        operator.model_validate({key: getattr(operator, key) for key in operator.model_fields_set})
        operands = [
            Tensor("", (), each.dtype) if isinstance(each, Number) else each and graph.tensors[each]
            for each in operation.inputs
        ]
        shapes = [result.shape for result in as_tuple(operator.infer(*operands))]
        if shapes != [graph.tensors[name].shape for name in operation.outputs]:
            return False
    return True


def within_ranges(ranged, ranges, make, places=None):
    """What `make` gives for the widest ranges that it can serve, and those ranges."""

    def made(graph, _):
        try:
            return make(graph)
        except OpenSizeError as error:
            if places is not None:
                places.append(place_of(error))
            raise

    return ranged.widest(ranges, "made", made)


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
        for place in set(questions):
            places[place] += 1
            seeds[place] = seed
    for place, count in places.most_common():
        print(f"{count:4} (seed {seeds[place]}) {place}")
    print(f"{whole} of {options.count} graphs have one plan for their whole ranges")


if __name__ == "__main__":
    main()
