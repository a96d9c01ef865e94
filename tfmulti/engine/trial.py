"""Run the user's code on a few rows, whole and split, to find what no shape reveals.

The trial learns which losses need all rows, which scalars are sums and how outputs combine.
If the split step then still differs from the whole one, it refuses. It runs eagerly, applies
no gradient, and leaves weights, metrics and seeds as they were.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfmulti.devices.group import Group
from tfmulti.engine import execute, pinned
from tfmulti.engine.comparison import Comparison, Outcome
from tfmulti.engine.replica import Findings, Replica, Run
from tfmulti.errors import Error
from tfmulti.input import batches, distribution
from tfmulti.input.batches import Batch
from tfmulti.log import logger
from tfmulti.multiworker import agreement, peers

ROWS = 7  # prime, so that the slices are uneven, and few enough for one device's memory

_OVERRULE = "overrule this check with tfmulti.scope(trial=False) or TFMULTI_TRIAL=false"


def run(group: Group, function: Callable[[Any], Any], name: str, batch: Batch) -> Findings:
    """Try `function`, which the user knows as `name`, on the first rows of `batch`."""
    # Code such as a bare `squeeze` trips on a slice of one row, which real batches may never make.
    few = min(
        max(ROWS, 2 * group.replicas + 1), batch.total - (batch.total > 3 and batch.total % 2 == 0)
    )
    failure: Exception | None = None
    # Some steps need pairs of rows or the full batch, and some barely fit in memory.
    for rows in dict.fromkeys((max(few, 2), batch.total, 2)):
        trial = Trial(group, function, Findings(batch.total))
        try:
            sample = trial.sample(batch, rows)
            whole = trial.outcome(sample, "by_row", whole=True)
        except Error:
            raise
        except Exception as error:
            failure = failure or error
            continue
        trial.judge(name, sample, whole)
        return trial.findings
    refusal = Error(
        f"{name} cannot be compared with one device, because it fails when run eagerly: "
        f"{_headline(failure)}\nMake it run with run_eagerly=True. If every scalar in it is a mean "
        f"over the batch, you can instead {_OVERRULE}."
    )
    refusal.__cause__ = failure
    return Findings(refusal=refusal)


def verify(replica: Replica) -> None:
    """Refuse a traced step that the trial could not run, or whose sums it cannot place."""
    if refusal := replica.run.findings.refusal:
        replica.run.refusal = refusal
        raise refusal
    sums = replica.run.findings.sums
    for kind in {kind for (kind, _), summed in sums.items() if summed}:
        tried, traced = (sum(k == kind for k, _ in sites) for sites in (sums, replica.scalars))
        if tried != traced and len({s for (k, _), s in sums.items() if k == kind}) > 1:
            raise replica.refuse(
                f"The step mixes sums and means over the batch in {kind}, inside a branch or loop "
                "over a tensor. Use keras.ops.mean throughout."
            )


@dataclasses.dataclass
class Trial:
    """Runs of one function, and what they have shown so far."""

    group: Group
    function: Callable[[Any], Any]
    findings: Findings

    def sample(self, batch: Batch, rows: int) -> Batch:
        """The rows to try, already through any on-device map."""
        element = batch.form.fill(distribution.sample(self.group, batch, rows))
        if batch.transform:
            alone = Run(self.group, self.findings, whole=True, trial=True)
            head = batches.of(element)
            with pinned.without_trace("free"):
                [element] = execute.on_replicas(
                    alone, lambda _, e: e, head.form, head.parts, (rows, 0, rows), batch.transform
                )
        return batches.of(tf.nest.map_structure(_varied, element))

    def outcome(self, sample: Batch, mode: pinned.Mode, *, whole: bool = False) -> Outcome:
        """Run the step once and note everything that it did."""

        def body(replica: Replica, element: Any) -> Outcome:
            result = self.function(element)
            execute.finish(replica)
            return Outcome.of(replica, result)

        sample = sample if whole else sample.for_worker(self.group)
        extent = (sample.rows, sample.start, sample.total)
        step = Run(self.group, self.findings, whole=whole, trial=True)
        with pinned.without_trace(mode) as effects, peers.waiting(self.group):
            each = execute.on_replicas(step, body, sample.form, sample.parts, extent)
        first: Outcome = each[0]
        return dataclasses.replace(first, effects=effects)

    def judge(self, name: str, sample: Batch, whole: Outcome) -> None:
        """Fill in the findings, or refuse."""
        try:
            difference = self._difference(sample, "by_row", whole)
            if difference and whole.effects.drew:
                alike = self.outcome(sample, "alike", whole=True)
                difference = self._difference(sample, "alike", alike) and difference
            if not difference and whole.effects.drew and whole.writes_state:
                free = self.outcome(sample, "free")
                difference = agreement.verdict(self.group, free.diverged(), free, self.findings)
        except Error:
            raise
        except Exception as error:
            raise Error(
                f"{name} runs on a whole batch but fails on a part of one: {_headline(error)}\n"
                "It may assume a fixed batch size. Take the size from the data, with "
                "keras.ops.shape(x)[0], or train on one device with num_gpus=1."
            ) from error
        if not difference:
            return
        if Comparison(whole, self.outcome(sample, "by_row", whole=True)).is_unrepeatable():
            logger.warning(
                "%s gives another result each time, through Python's or NumPy's random numbers "
                "or state, so it could not be compared with one device.",
                name,
            )
            self.findings.sums.clear()
            self.findings.outputs.clear()
            return
        raise Error(
            f"{name} would not give one device's result on {self.group.replicas} devices. On "
            f"{sample.total} rows, whole and split, {difference}.\n"
            "Something in it combines the rows of a batch, other than by a plain mean or sum, or "
            "divides by the number of devices. Move that into a loss or a metric, which are given "
            "all rows, or train on one device with num_gpus=1.\n"
            f"If it is meant to work per device, {_OVERRULE}."
        )

    def _difference(self, sample: Batch, mode: pinned.Mode, whole: Outcome) -> str | None:
        # A scalar that turns out to be a sum changes those computed from it, so go round again.
        for _ in range(len(whole.scalars) + 1):
            comparison = Comparison(whole, split := self.outcome(sample, mode))
            if not comparison.learn_sums(self.findings):
                break
        difference = comparison.difference(self.findings)
        return agreement.verdict(self.group, difference, split, self.findings)


def _varied(rows: Any) -> Any:
    """Make identical rows differ. They hide any mixing, and leave batch norm only rounding."""
    if not isinstance(rows, tf.Tensor) or rows.shape.rank < 2:
        return rows
    pixels = rows.dtype == tf.uint8 and rows.shape.rank > 2
    if not (rows.dtype.is_floating or pixels) or not tf.reduce_all(rows == rows[:1]):
        return rows
    noise = np.random.default_rng(0).uniform(0, 1, rows.shape.as_list())
    return tf.cast((np.asarray(rows, "float64") + noise * (255 if pixels else 1)) / 2, rows.dtype)


def _headline(error: BaseException | None) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:300]}"
