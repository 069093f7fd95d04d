"""The training loop."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from ..core.console import Progress, note, warn
from ..core.errors import DraftcacheError
from ..core.store import Store
from . import checkpoints
from .batches import Batch
from .corpus import Corpus
from .learner import Learner
from .metrics import Metrics, MetricsLog
from .optimizer import rate_factor
from .ranks import Ranks
from .run import Recipe
from .schedule import Planned, Schedule

_SECONDS_BETWEEN_CHECKPOINTS = 600
_MOST_FAILURES_IN_A_ROW = 5
_MOST_HELD_OUT_SCORES = 20


@dataclass
class Loop:
    learner: Learner
    corpus: Corpus
    schedule: Schedule
    held_out: Sequence[Planned]
    recipe: Recipe
    ranks: Ranks
    store: Store
    log: MetricsLog | None
    """Only the leading rank has one."""
    save_every: int | None

    tokens: int = 0
    seconds: float = 0.0
    skipped_steps: int = 0
    _failures_in_a_row: int = 0
    _last_saved: float = field(default_factory=time.monotonic)

    def run(self, steps_done: int) -> None:
        ranks, steps, ends = self.ranks, self.schedule.steps, self.schedule.epoch_ends
        scored_at = ends[:: -math.ceil(len(ends) / _MOST_HELD_OUT_SCORES)]
        plan = islice(self.schedule.batches(steps_done), ranks.rank, None, ranks.count)
        batches = self.corpus.batches(plan)
        with Progress("Training", steps, "steps", done=steps_done, visible=ranks.leads) as progress:
            for step in range(steps_done + 1, steps + 1):
                started = time.perf_counter()
                ours = list(islice(batches, self.recipe.batches_a_step // ranks.count))
                metrics = self._learn(step, ours)
                self.seconds += time.perf_counter() - started
                self.tokens += sum(len(batch.input_ids) for batch in ours)
                progress.advance(detail=str(metrics) if metrics else None)
                if step in scored_at:
                    self._assess(step)
                if self.log and (step == steps or self._checkpoint_is_due(step)):
                    self._save(step, self.log)

    def _learn(self, step: int, batches: list[Batch]) -> Metrics | None:
        rate = self.recipe.learning_rate * rate_factor(step, self.schedule.steps)
        score, gradient_norm = self.learner.learn(batches, rate)
        if not math.isfinite(gradient_norm):
            self._report_failure(step, batches)
            return None
        if not score.weight:
            return None
        self._failures_in_a_row = 0
        metrics = Metrics.of(score, step, "train", rate, gradient_norm)
        if self.log:
            self.log.add(metrics)
        return metrics

    def _report_failure(self, step: int, batches: list[Batch]) -> None:
        samples = ", ".join(repr(name) for batch in batches for name in batch.ids)
        warn(f"Step {step} made no update: its loss or gradient is not finite. Samples: {samples}.")
        self.skipped_steps += 1
        self._failures_in_a_row += 1
        if self._failures_in_a_row >= min(_MOST_FAILURES_IN_A_ROW, self.schedule.steps):
            raise DraftcacheError(
                f"The last {self._failures_in_a_row} steps had no finite loss or gradient.",
                "Check the cache with `draftcache verify`, or use a lower --learning-rate.",
            )

    def _assess(self, step: int) -> None:
        ours = self.held_out[self.ranks.rank :: self.ranks.count]
        score = self.learner.assess(self.corpus.batches(ours))
        if self.log and score.weight:
            metrics = Metrics.of(score, step, "held_out")
            self.log.add(metrics)
            note(f"Held out, after step {step:,}: {metrics}")

    def _checkpoint_is_due(self, step: int) -> bool:
        if self.save_every:
            return step % self.save_every == 0
        return time.monotonic() - self._last_saved > _SECONDS_BETWEEN_CHECKPOINTS

    def _save(self, step: int, log: MetricsLog) -> None:
        checkpoint = self.learner.checkpoint(step)
        if not all(weight.isfinite().all() for weight in checkpoint.weights.values()):
            raise DraftcacheError(
                f"The weights are not finite after step {step}, and were not saved.",
                "Use a lower --learning-rate.",
            )
        log.publish()
        checkpoints.save(self.store, checkpoint)
        self._last_saved = time.monotonic()
