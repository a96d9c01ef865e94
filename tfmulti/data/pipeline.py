"""`tfmulti.dataset`: a tuned pipeline of global batches, which knows each worker's part."""

import dataclasses
import functools
import numbers
import os
import random
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.data import arrays, draws, images, records, streams
from tfmulti.data.sharding import Part, Recipe
from tfmulti.data.sources import Indexed, Order, Streamed, shuffle_rows
from tfmulti.errors import Error


@dataclasses.dataclass(frozen=True)
class _Plan:
    source: Indexed | Streamed
    batch_size: int
    order: Order | None
    parse: Callable[..., Any] | None
    cache: bool

    def build(self, index: int, count: int) -> tf.data.Dataset | None:
        part = Part(self.batch_size, index, count)
        if not part.size:  # there are more workers than rows in a batch
            first = self.build(0, count)
            return None if first is None else first.take(0)
        with tf.init_scope(), tf.device("CPU:0"):
            batches = self._batches(part)
            return None if batches is None else batches.prefetch(tf.data.AUTOTUNE)

    def _batches(self, part: Part) -> tf.data.Dataset | None:
        order = None if self.cache else self.order  # a cache is filled once, and shuffled whole
        if isinstance(self.source, Indexed):
            batches = self.source.batches(part, order)
            if not (self.parse or self.cache):
                return batches
            known = tf.data.experimental.assert_cardinality(part.rows_of(self.source.size))
            rows = batches.unbatch().apply(known)
        else:
            rows = self.source(part, order)
            if rows is None:
                return None
        if self.parse:
            rows = rows.map(self.parse, tf.data.AUTOTUNE)
        if self.cache:
            rows = rows.cache()
            if self.order:
                rows = shuffle_rows(rows, tf.data.UNKNOWN_CARDINALITY, self.order.seed, part)
        return rows.batch(part.size)


def _is_whole(value: Any, least: int | None = None) -> bool:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return whole and (least is None or value >= least)


def _image_size(value: Any) -> tuple[int, int]:
    pair = (value, value) if _is_whole(value) else value
    if (
        not isinstance(pair, list | tuple)
        or len(pair) != 2
        or not all(_is_whole(n, 1) for n in pair)
    ):
        raise Error(f"image_size is {value!r}. It takes (height, width), such as (224, 224).")
    return int(pair[0]), int(pair[1])


def _paths(source: Any) -> list[str] | None:
    """The paths or globs that `source` is, if it is any."""
    given = source if isinstance(source, list | tuple) else [source]
    if given and all(isinstance(each, str | bytes | os.PathLike) for each in given):
        return [os.path.expanduser(os.fsdecode(each)) for each in given]
    return None


def _open(source: Any, image_size: Any) -> tuple[Indexed | Streamed, list[str] | None]:
    """The source, and its class names if it has any."""
    paths = _paths(source)
    if image_size is not None:
        if paths is None or len(paths) != 1:
            raise Error("image_size is for one folder of images. Resize other sources in `parse`.")
        return images.images(paths[0], _image_size(image_size))
    if paths is not None:
        return records.records(paths), None
    if isinstance(source, tf.data.Dataset):
        return streams.stream(source), None
    return arrays.arrays(source), None


def dataset(
    source: Any,
    *,
    batch_size: int,
    shuffle: bool = False,
    seed: int | None = None,
    parse: Callable[..., Any] | None = None,
    cache: bool = False,
    image_size: int | tuple[int, int] | None = None,
) -> tf.data.Dataset:
    """A parallel, prefetched dataset of global batches, in which each row comes once an epoch.

    Args:
        source: Arrays or a nest of them, an unbatched `tf.data.Dataset`, TFRecord files (a path,
            a glob or a list), or a folder with a subfolder of images for each class.
        batch_size: The rows of one step, over all devices and workers. The last batch may be short.
        shuffle: Whether each epoch has a new order.
        seed: Makes those orders repeat. Give every worker the same one, or none.
        parse: Maps one row or record, in parallel on the host.
        cache: Whether to keep the parsed rows in memory after the first epoch.
        image_size: The (height, width) that a folder's images are resized to.

    Returns:
        The dataset. For a folder it yields uint8 images and int32 labels, and has `class_names`.
    """
    if not _is_whole(batch_size, 1):
        raise Error(f"batch_size is {batch_size!r}. It takes a whole number of rows, at least 1.")
    if seed is not None and not _is_whole(seed):
        raise Error(f"seed is {seed!r}. It takes a whole number or None.")
    if parse is not None and not callable(parse):
        raise Error(f"parse is {parse!r}. It takes a function from one record to one example.")
    for name, value in ("shuffle", shuffle), ("cache", cache):
        if value not in (True, False):
            raise Error(f"{name} is {value!r}. It takes True or False.")
    with tf.init_scope(), tf.device("CPU:0"):
        opened, class_names = _open(source, image_size)
    order = None
    if shuffle:  # keras.utils.set_random_seed seeds `random`
        chosen = random.getrandbits(63) if seed is None else int(seed)
        order = Order(draws.mix(chosen), shared=seed is not None)
    # One pipeline for each worker, so that its count of epochs carries over from `fit` to `fit`.
    build = functools.cache(_Plan(opened, int(batch_size), order, parse, bool(cache)).build)
    sample = opened.sample if isinstance(opened, Indexed) else tuple
    result = datasets.with_note(build(0, 1), Recipe(build, sample))
    if class_names is not None:
        result.class_names = class_names
    return result
