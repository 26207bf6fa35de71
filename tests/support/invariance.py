"""Checks that each of many completions has the bits that it has alone in a fresh model.

The prompts share prefixes, and differ in their lengths and their settings. They run in several orders, on one
model that keeps its pages from one order to the next.
"""

import argparse
import sys
import tempfile

import numpy as np

from dynfuse.models.checkpoint import open_checkpoint
from dynfuse.models.generator import TextGenerator
from dynfuse.models.plans import Plans
from dynfuse.models.settings import ModelSettings, Sampling
from dynfuse.pipeline.engine import Engine, read_target
from dynfuse.runtime import open_device

DRAWS = [{}, {"temperature": 1}, {"temperature": 0.7, "top_p": 0.8}, {"temperature": 1.5, "top_k": 5}]


def compiled(path, placement, **settings):
    checkpoint = open_checkpoint(path)
    engine = Engine(open_device(placement["device"]), read_target(placement.get("target")))
    return TextGenerator(checkpoint, Plans(checkpoint, ModelSettings(**settings), engine))


def fresh(generator):
    """The same kernels, with an empty cache."""
    return TextGenerator(generator.checkpoint, generator.plans)


def complete(generator, requests):
    """Each request is a prompt with its `Sampling`."""
    completions = dict(generator.completions([generator.sequence(*each) for each in requests]))
    return [completions[at] for at in range(len(requests))]


def random_requests(generator, count, new_tokens, seed=0):
    """Most prompts begin as an earlier one does, and many end at the edge of a page, or next to it."""
    random, plans, requests = np.random.default_rng(seed), generator.plans, []
    for _ in range(count):
        edge = 32 * random.integers(1 + plans.context // 32) + random.integers(-1, 2)
        length = np.clip(random.choice([edge, random.integers(plans.context)]), 1, plans.context - 1)
        prompt = random.integers(plans.vocabulary, size=length).tolist()
        if requests and random.random() < 0.6:
            start = requests[random.integers(len(requests))][0][: random.integers(2 * length)]
            prompt = [*start, *prompt][:length]
        draw = DRAWS[random.integers(len(DRAWS))]
        requests.append((prompt, Sampling(int(random.integers(new_tokens)) + 1, seed=seed, **draw)))
    return requests


def differences(generator, requests, orders=2, seed=0):
    """The places of the requests whose completions differ, in any order, from what they are alone."""
    alone = [complete(fresh(generator), [each])[0] for each in requests]
    random, places = np.random.default_rng(seed), set()
    for _ in range(orders):
        order = random.permutation(len(requests)).tolist()
        together = complete(generator, [requests[at] for at in order])
        places |= {at for at, each in zip(order, together, strict=True) if each != alone[at]}
    return sorted(places)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a checkpoint, or the name of a family for a small random one")
    for name, default in {"prompts": 200, "new-tokens": 40, "batch": 32, "context": 512, "bits": 16}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in ("precision", "device", "target"):
        parser.add_argument(f"--{name}")
    given = vars(parser.parse_args())
    model, prompts, new_tokens = (given.pop(name) for name in ("model", "prompts", "new_tokens"))
    placement = {name: given.pop(name) for name in ("device", "target")}
    with tempfile.TemporaryDirectory() as folder:
        from tests.support.checkpoints import CONFIGS, save_checkpoint

        generator = compiled(
            save_checkpoint(folder, model) if model in CONFIGS else model, placement, **given
        )
        differing = differences(generator, random_requests(generator, prompts, new_tokens))
    print(f"{len(differing)} of {prompts} completions differ from what they are alone", *differing)
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
