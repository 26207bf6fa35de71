"""The public `LanguageModel`."""

from collections.abc import Generator, Iterable, Mapping
from numbers import Integral
from os import PathLike, fspath
from typing import Any

from dynfuse import runtime
from dynfuse.errors import SpecError, check_argument
from dynfuse.models.completions import Completion
from dynfuse.models.generator import TextGenerator
from dynfuse.models.model_specs import open_model
from dynfuse.models.plans import Plans
from dynfuse.models.settings import ModelSettings, Sampling
from dynfuse.pipeline.engine import Engine

#: A raw text, token ids, or the messages of a chat.
Prompt = str | Iterable[int] | Iterable[Mapping[str, Any]]


class LanguageModel:
    """A checkpoint, compiled for a device. `path` is hf://OWNER/REPO, a folder or a .gguf file."""

    def __init__(
        self,
        path: str | PathLike[str],
        batch: int = 32,
        context: int = 4096,
        bits: int = 16,
        precision: str | None = None,
        device: str | int | None = None,
    ) -> None:
        check_argument("path", path, str | PathLike, "a path")
        check_argument("device", device, str | Integral | None, "text or an index")
        settings = ModelSettings(batch, context, bits, precision)
        runtime.start_opening(device)
        checkpoint = open_model(fspath(path))
        engine = Engine(runtime.open_device(device))
        self._generator = TextGenerator(checkpoint, Plans(checkpoint, settings, engine))

    def generate(
        self,
        prompts: Iterable[Prompt],
        new_tokens: int = 256,
        temperature: float = 0,
        top_p: float = 1,
        top_k: int | None = None,
        seed: int = 0,
        stop: str | Iterable[str | int] = (),
    ) -> list[Completion]:
        """A completion for each prompt, in their order. None depends on the other prompts."""
        check_argument("prompts", prompts, Iterable, "a list of prompts")
        if isinstance(prompts, str | bytes | Mapping):
            raise SpecError("the argument 'prompts' must be a list of prompts; for one, pass [prompt]")
        sampling = Sampling(new_tokens, temperature, top_p, top_k, seed, stop)
        sequences = [self._generator.sequence(x, sampling, f"prompts[{at}]") for at, x in enumerate(prompts)]
        completions = dict(self._generator.completions(sequences))
        return [completions[at] for at in range(len(sequences))]

    def stream(
        self,
        prompt: Prompt,
        new_tokens: int = 256,
        temperature: float = 0,
        top_p: float = 1,
        top_k: int | None = None,
        seed: int = 0,
        stop: str | Iterable[str | int] = (),
    ) -> Generator[str, None, object]:
        """The text that `generate` would give, in pieces as it comes."""
        sampling = Sampling(new_tokens, temperature, top_p, top_k, seed, stop)
        return self._generator.pieces(self._generator.sequence(prompt, sampling))
