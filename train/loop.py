"""The training loop."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from ..core.console import Progress, note, warn
from ..core.devices import explaining_out_of_memory
from ..core.errors import DraftcacheError
from ..core.store import Store
from . import checkpoints
from .batches import Batch
from .learner import Learner
from .metrics import Metrics, MetricsLog
from .optimizer import rate_factor
from .ranks import Ranks
from .schedule import Planned, pack
from .setup import Setup

_SECONDS_BETWEEN_CHECKPOINTS = 600
_MOST_FAILURES_IN_A_ROW = 5
_MOST_HELD_OUT_SCORES = 20


@dataclass
class Loop:
    learner: Learner
    setup: Setup
    ranks: Ranks
    store: Store
    log: MetricsLog | None
    """Only the leading rank has one."""
    save_every: int | None

    tokens: int = 0
    seconds: float = 0.0
    skipped_steps: int = 0
    _failures_in_a_row: int = 0
    _samples_of_step: list[str] = field(default_factory=list)
    _last_saved: float = field(default_factory=time.monotonic)

    def run(self, steps_done: int) -> None:
        steps, ends = self.setup.schedule.steps, self.setup.schedule.epoch_ends
        scored_at = ends[:: -math.ceil(len(ends) / _MOST_HELD_OUT_SCORES)]
        batches = self._batches(steps_done)
        with (
            Progress("Training", steps, "steps", done=steps_done, visible=self.ranks.leads) as bar,
            explaining_out_of_memory("Lower --batch-tokens, and raise --accumulate to match."),
        ):
            for step in range(steps_done + 1, steps + 1):
                started = time.perf_counter()
                metrics = self._learn(step, batches)
                self.seconds += time.perf_counter() - started
                bar.advance(detail=str(metrics) if metrics else None)
                if step in scored_at:
                    self._assess(step)
                if self.log and (step == steps or self._checkpoint_is_due(step)):
                    self.log.publish()  # First, because a saved last step is never run again.
                    self._save(step)

    def _batches(self, steps_done: int) -> Iterator[Batch]:
        plan = self.setup.schedule.batches(steps_done)
        for batch in self.setup.corpus.batches(
            islice(plan, self.ranks.rank, None, self.ranks.count)
        ):
            self.tokens += len(batch.input_ids)
            self._samples_of_step += batch.ids
            yield batch

    def _learn(self, step: int, batches: Iterator[Batch]) -> Metrics | None:
        rate = self.setup.manifest.recipe.learning_rate * rate_factor(
            step, self.setup.schedule.steps
        )
        self._samples_of_step.clear()
        score, gradient_norm = self.learner.learn(batches, rate)
        if not math.isfinite(gradient_norm):
            self._report_failure(step)
            return None
        if not score.weight:
            return None
        self._failures_in_a_row = 0
        metrics = Metrics.of(score, step, "train", rate, gradient_norm)
        if self.log:
            self.log.add(metrics)
        return metrics

    def _report_failure(self, step: int) -> None:
        samples = ", ".join(map(repr, self._samples_of_step))
        warn(f"Step {step} made no update: its loss or gradient is not finite. Samples: {samples}.")
        self.skipped_steps += 1
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= min(_MOST_FAILURES_IN_A_ROW, self.setup.schedule.steps):
            raise DraftcacheError(
                f"The last {self._failures_in_a_row} steps had no finite loss or gradient.",
                "Check the cache with `draftcache verify`, or use a lower --learning-rate.",
            )

    def _assess(self, step: int) -> None:
        corpus, recipe = self.setup.corpus, self.setup.manifest.recipe
        packed = pack(self.setup.held_out, corpus.lengths, recipe.batch_tokens)
        ours = map(Planned, packed[self.ranks.rank :: self.ranks.count])
        score = self.learner.assess(corpus.batches(ours))
        if self.log and score.weight:
            metrics = Metrics.of(score, step, "held_out")
            note(f"Held out, after step {step:,}: {metrics}")
            if math.isfinite(metrics.loss):
                self.log.add(metrics)

    def _checkpoint_is_due(self, step: int) -> bool:
        if self.save_every:
            return step % self.save_every == 0
        return time.monotonic() - self._last_saved > _SECONDS_BETWEEN_CHECKPOINTS

    def _save(self, step: int) -> None:
        checkpoint = self.learner.checkpoint(step)
        if not all(weight.isfinite().all() for weight in checkpoint.weights.values()):
            raise DraftcacheError(
                f"The weights are not finite after step {step}, and were not saved.",
                "Use a lower --learning-rate.",
            )
        is_last = step == self.setup.schedule.steps
        checkpoints.save(self.store, checkpoint._replace(optimizer={}) if is_last else checkpoint)
        self._last_saved = time.monotonic()
