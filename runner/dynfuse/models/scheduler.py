"""Continuous batching: which sequences each step of a model serves.

    waiting -> being read, a page to a row -> ready -> among the first `batch`, which are decoded

Prompts are read only when a row would be idle, and then as many pages as a step holds. So the steps that read
are full, and a row that falls free usually finds a sequence that is ready.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass

import numpy as np

from dynfuse.models.pages import PAGE, Pages, pages_for
from dynfuse.models.plans import BURST, Plans
from dynfuse.models.sequences import Sequence, column, row_inputs
from dynfuse.models.steps import Chain, Chains
from dynfuse.pipeline.step_counter import StepCounter

#: A GPU waits about this long for the host after each burst.
_STEPS_BETWEEN_BURSTS = 0.5


@dataclass
class Work:
    """What the device has been given so far."""

    prefill_steps: int = 0
    prefill_rows: int = 0
    decoding_steps: int = 0


class Scheduler:
    """Calls share it, so that any number of them may be under way."""

    def __init__(self, plans: Plans) -> None:
        self.work = Work()
        self._plans = plans
        self._chains = Chains(plans)
        self._lock = threading.Lock()
        self._step_seconds = math.inf
        self._start_afresh()
        if not plans.prefill.is_resized:
            self._warm_up()

    def _warm_up(self) -> None:
        """An even and an odd step of idle rows at each size, so that no prompt waits for their recording."""
        prefill = self._plans.prefill
        for rows in sorted({prefill.rows_for(count + 1) for count in range(prefill.rows)}) * 2:
            self._read([], rows)
            self._collect()
        self._decode([], 2)
        self._collect()
        self.work = Work()

    def _start_afresh(self) -> None:
        self._chains.reset()
        self._pages = Pages(self._plans.pool)
        self._waiting: deque[Sequence] = deque()
        #: Those that hold pages, in the order in which they came.
        self._admitted: list[Sequence] = []
        #: The pages of the latest one's prompt that no step has been given yet.
        self._unread: deque[tuple[Sequence, int]] = deque()
        #: The chain whose steps are under way, and the sequence that takes each row's tokens.
        self._launched: tuple[Chain, dict[int, Sequence]] | None = None
        #: Those of the latest launch, if it was a burst.
        self._loaded: list[Sequence] | None = None
        self._burst_began = 0.0
        self._is_sound = True

    def run(self, sequences: Iterable[Sequence]) -> Generator[Sequence]:
        """Yields a sequence whenever it has new tokens. The device goes on meanwhile.

        The caller may end that sequence, by setting its `finish`.
        """
        unfinished, news, queue = dict.fromkeys(sequences), dict[Sequence, None](), None
        try:
            while unfinished:
                with self._lock:
                    # After Ctrl-C, an error or a NaN, no page is trusted. Unfinished sequences begin again.
                    if not self._is_sound:
                        self._start_afresh()
                    if queue is not self._waiting:
                        queue = self._waiting
                        for each in (each for each in unfinished if not each.finish):
                            each.tokens, each.log_probabilities, each.news = [], [], news
                            queue.append(each)
                    if not news:
                        self._advance()
                    changed = list(news)
                    news.clear()
                for each in changed:
                    is_over = each.finish is not None
                    if each in unfinished:
                        yield each
                    if is_over or (each.finish and each not in news):
                        unfinished.pop(each, None)
        finally:
            for each in unfinished:
                each.finish = each.finish or "stop"

    def _advance(self) -> None:
        self._is_sound = False
        if not self._collect():
            return
        self._retire()
        reading = self._unread[0][0] if self._unread else None
        ready = [each for each in self._admitted[: self._plans.batch] if each is not reading]
        if len(ready) < self._plans.batch and (pages := self._pages_to_read()):
            self._read(pages, len(pages))
        elif ready:
            self._decode(ready, self._next_burst(ready))
        self._is_sound = True

    def _collect(self) -> bool:
        """False if a row has met a NaN, even past its sequence's end, since its pages may then hold some."""
        if self._launched is None:
            return True
        (chain, takers), self._launched = self._launched, None
        tokens, log_probabilities = chain.collect()
        if self._loaded:
            self._step_seconds = (time.perf_counter() - self._burst_began) / tokens.shape[1]
        token_rows, log_probability_rows = tokens.tolist(), log_probabilities.tolist()
        for row, sequence in takers.items():
            if not sequence.finish:
                sequence.extend(token_rows[row], log_probability_rows[row])
        return not np.isnan(log_probabilities[list(takers)]).any()

    def _retire(self) -> None:
        admitted, self._admitted = self._admitted, []
        for each in admitted:
            if each.finish:
                self._pages.release(each.pages.tolist())
            else:
                self._admitted.append(each)
        if self._unread and self._unread[0][0] not in self._admitted[-1:]:
            self._unread.clear()

    def _pages_to_read(self) -> list[tuple[Sequence, int]]:
        rows: list[tuple[Sequence, int]] = []
        while len(rows) < self._plans.prefill.rows and (self._unread or self._admit()):
            sequence, index = row = self._unread.popleft()
            if index < len(sequence.prefixes):
                self._pages.share(int(sequence.pages[index]), sequence.prefixes[index])
            rows.append(row)
        return rows

    def _admit(self) -> bool:
        """A sequence gets all the pages that it can ever need, so none that has begun has to wait."""
        while self._waiting and self._waiting[0].finish:
            self._waiting.popleft()
        if not self._waiting:
            return False
        sequence = self._waiting[0]
        if not (reserved := self._pages.reserve(pages_for(sequence.last_position + 1), sequence.prefixes)):
            return False
        table, shared = reserved
        sequence.pages = np.array(table, np.int32)
        self._chains.clear_up_to(max(table))
        self._admitted.append(self._waiting.popleft())
        self._unread.extend((sequence, x) for x in range(shared, len(sequence.prefixes) + 1))
        return True

    def _read(self, pages: list[tuple[Sequence, int]], count: int) -> None:
        """A step of at least `count` rows, of which the first have these pages of prompts."""
        rows = self._plans.prefill.rows_for(count)
        inputs = row_inputs([each for each, _ in pages], rows, self._plans.table, self._plans.vocabulary)
        texts = [each.prompt[index * PAGE : (index + 1) * PAGE] for each, index in pages]
        inputs["tokens"] = np.zeros((rows, PAGE), np.int64)
        for row, text in zip(inputs["tokens"], texts, strict=False):
            row[: len(text)] = text
        inputs["starts"] = column([index * PAGE for _, index in pages], rows)
        inputs["last"] = column([len(text) - 1 for text in texts], rows)
        chain = self._chains.of(self._plans.prefill, rows)
        chain.load(inputs)
        chain.launch(1)
        takers = {row: each for row, (each, index) in enumerate(pages) if index == len(each.prefixes)}
        self._launched, self._loaded = (chain, takers), None
        self.work.prefill_steps += 1
        self.work.prefill_rows += len(pages)

    def _decode(self, sequences: list[Sequence], count: int) -> None:
        """A burst of `count` steps. Rows that go on from the last burst have all they need on the device."""
        rows = self._plans.decoding.rows_for(len(sequences))
        chain = self._chains.of(self._plans.decoding, rows)
        if sequences != self._loaded:
            inputs = row_inputs(sequences, rows, self._plans.table, self._plans.vocabulary)
            inputs["tokens"] = column([each.tokens[-1] for each in sequences], rows)[:, None]
            inputs["starts"], inputs["last"] = np.maximum(inputs["positions"] - 1, 0), column([], rows)
            chain.load(inputs)
        self._burst_began = time.perf_counter()
        chain.launch(count)
        self._launched, self._loaded = (chain, dict(enumerate(sequences))), sequences
        self.work.decoding_steps += count

    def _next_burst(self, sequences: list[Sequence]) -> int:
        """A row that ends is idle for the rest of the burst, so short completions get short bursts."""
        taken = sum(len(each.tokens) for each in sequences) // len(sequences)
        left = np.array([each.most_tokens - len(each.tokens) for each in sequences])
        counter = StepCounter(taken + min(int(left.max()), BURST), taken)
        longest = counter.next_burst(self._step_seconds, may_end=True)
        if len(self._admitted) + len(self._waiting) == len(sequences):
            return longest
        # Others are waiting for the rows that will reach their last token.
        steps = np.arange(1, longest + 1)
        idle = np.maximum(steps[:, None] - left, 0).mean(axis=1)
        return int(steps[np.argmin((idle + _STEPS_BETWEEN_BURSTS) / steps)])
