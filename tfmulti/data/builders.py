"""Build the pipelines of a `tfmulti.dataset`: whole, for one worker, or from some batch on."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Sequence

import tensorflow as tf

from tfmulti.aliases import NestFunction
from tfmulti.compat import datasets
from tfmulti.data.order import Key, Order, shuffled, with_length
from tfmulti.data.sharding import Part
from tfmulti.data.sources.base import Indexed, Streamed
from tfmulti.data.sources.subsets import Subset
from tfmulti.log import logger

_UNCHANGING = frozenset({"prefetch", "options"})


class DatasetPlan:
    """The arguments of one `tfmulti.dataset` call."""

    def __init__(
        self,
        whole: Indexed | Streamed,
        batch_size: int,
        key: Key | None,
        parse: NestFunction | None,
        cache: bool,
        subset: Subset | None,
    ) -> None:
        self.whole, self.subset = whole, subset
        self.source = whole.only(subset) if subset and isinstance(whole, Indexed) else whole
        self.batch_size, self.key, self.parse, self.cache = batch_size, key, parse, cache
        # One pipeline for each worker, so its count of epochs carries over from `fit` to `fit`.
        self.build = functools.cache(self._build)

    def _build(self, index: int = 0, count: int = 1, agreed: Key | None = None) -> tf.data.Dataset:
        part = Part(self.batch_size, index, count)
        key = self.key and (agreed or self.key)
        with tf.init_scope(), tf.device("CPU:0"):
            order = key and Order(key, shared=count == 1 or agreed is not None or not key.salt)
            builder = PipelineBuilder(self, part, order)
            batches = builder.batches()
            return None if batches is None else datasets.with_note(batches, builder)


@dataclasses.dataclass(frozen=True)
class PipelineBuilder:
    """Builds one worker's pipeline for a plan. That pipeline carries it as a note."""

    plan: DatasetPlan
    part: Part
    order: Order | None

    @property
    def depends_on_workers(self) -> bool:
        """Whether another number of workers would get other global batches."""
        mixes_parts = self.plan.cache and self.order is not None
        return mixes_parts or not isinstance(self.plan.source, Indexed)

    @property
    def skips_unread(self) -> bool:
        """Whether `batches` gets past the first ones without reading them."""
        return isinstance(self.plan.source, Indexed) and not (self.plan.cache and self.order)

    def batches(self, skip: int = 0) -> tf.data.Dataset | None:
        """An epoch without its first `skip` batches."""
        plan, part = self.plan, self.part
        if not part.size:  # there are more workers than examples in a batch
            first = PipelineBuilder(plan, Part(part.batch_size, 0, part.count), None).batches()
            return None if first is None else first.take(0)
        # A cache is filled once, by a whole epoch, and shuffled whole.
        caches = plan.cache and (self.order is not None or not skip)
        order, unread = (None, 0) if caches else (self.order, skip)
        if isinstance(plan.source, Indexed):
            batches = plan.source.batches(part, order, unread)
            if not (plan.parse or caches):
                return batches.prefetch(tf.data.AUTOTUNE)
            length = max(part.examples_of(plan.source.size) - unread * part.size, 0)
            examples = with_length(batches.unbatch(), length)
        else:
            examples = plan.source.examples(part, order, plan.subset)
            if examples is None:
                return None
            examples = examples.skip(unread * part.size) if unread else examples
        if plan.parse:
            examples = examples.map(plan.parse, tf.data.AUTOTUNE)
        if caches:
            examples = examples.cache()
            if self.order:
                examples = shuffled(examples, tf.data.UNKNOWN_CARDINALITY, self.order, part.index)
            examples = examples.skip(skip * part.size) if skip else examples
        return examples.batch(part.size).prefetch(tf.data.AUTOTUNE)

    def sample(self) -> tf.data.Dataset:
        """A dataset of one batch, reading which moves no order on and fills no cache."""
        plan = copy.copy(self.plan)
        plan.cache = False
        return PipelineBuilder(plan, self.part, None).batches().take(1)  # type: ignore[union-attr]

    def length(self, most: int) -> int:
        """The batches of an epoch, counted no further than `most`."""
        plan = self.plan
        if isinstance(plan.source, Indexed):
            total = self.part.examples_of(plan.source.size)
        else:
            unshuffled: tf.data.Dataset = plan.source.examples(self.part, None, plan.subset)
            first = unshuffled.take(most * self.part.size)
            total = int(first.reduce(tf.constant(0, tf.int64), lambda count, _: count + 1))
        return min(-(-total // self.part.size), most)


def of(dataset: tf.data.Dataset) -> PipelineBuilder | None:
    """The builder of this very dataset, and not of one that it reads."""
    found = datasets.find_note(dataset, PipelineBuilder, frozenset())
    return found[0] if found else None


def within(dataset: object) -> list[PipelineBuilder]:
    """The builders of every `tfmulti.dataset` that a pipeline reads."""
    nodes = datasets.walk(dataset) if isinstance(dataset, tf.data.Dataset) else ()
    return list(dict.fromkeys(filter(None, map(of, nodes))))


def orders(dataset: object) -> list[Order]:
    """The orders of those that shuffle."""
    return [builder.order for builder in within(dataset) if builder.order]


def for_worker(
    dataset: tf.data.Dataset, index: int, count: int, key: Key | None = None
) -> tf.data.Dataset | None:
    """This worker's part of each global batch, or None if `tfmulti.dataset` cannot tell.

    Workers that pass one `key` shuffle alike, whatever seeds they were given.
    """
    found = datasets.find_note(dataset, PipelineBuilder, _UNCHANGING)
    if found is None:
        return None
    if count == 1:
        return dataset
    builder, redo = found
    part = builder.plan.build(index, count, key)
    return None if part is None else redo(part)


def warn_of_overlap(
    training: Sequence[PipelineBuilder], validation: Sequence[PipelineBuilder]
) -> None:
    """Two calls that split one source must be given the same share and seed."""
    for first, second in itertools.product(training, validation):
        kept, held = first.plan.subset, second.plan.subset
        if not kept or not held or kept.validation or not held.validation:
            continue
        overlaps = kept.seed != held.seed or kept.share < held.share
        if overlaps and first.plan.whole.hidden.outline == second.plan.whole.hidden.outline:
            logger.warning(
                "The training and validation subsets were made with another seed or "
                "validation_split each, so validation sees examples that were trained on. Pass "
                'both calls the same values, or make one call with subset="both".'
            )


def seekable(dataset: object) -> PipelineBuilder | None:
    """The builder, if `rest` can enter this dataset at any batch."""
    endless = isinstance(dataset, tf.data.Dataset) and datasets.repeats_for_ever(dataset)
    found = datasets.find_note(
        dataset, PipelineBuilder, _UNCHANGING | ({"repeat"} if endless else set())
    )
    if found is None:
        return None
    source = found[0].plan.source
    return found[0] if isinstance(source, Indexed) or source.repeats else None


def rest(dataset: tf.data.Dataset, builder: PipelineBuilder, skip: int) -> tf.data.Dataset:
    """What `dataset.skip(skip)` would give, for a `seekable` one."""
    if 0 <= int(dataset.cardinality()) <= skip:  # nobody will read it, and so draw its order
        if builder.order:
            builder.order.pass_over(1)
        return dataset.take(0)
    if not datasets.repeats_for_ever(dataset):
        return builder.batches(skip).with_options(dataset.options())  # type: ignore[union-attr]
    epochs, skip = divmod(skip, max(builder.length(most=skip + 1), 1))
    if builder.order:
        builder.order.pass_over(epochs)
    return builder.batches(skip).concatenate(dataset) if skip else dataset  # type: ignore[union-attr]
