"""`tfmulti.dataset`: a tuned pipeline of global batches, which knows each worker's part."""

import itertools
import numbers
import os
from collections.abc import Iterator

import tensorflow as tf

from tfmulti.aliases import Data, NestFunction
from tfmulti.config.values import is_whole, whole_number
from tfmulti.data import iterators
from tfmulti.data.builders import DatasetPlan
from tfmulti.data.maps import draws
from tfmulti.data.order import Key
from tfmulti.data.sources import arrays, images, records, streams
from tfmulti.data.sources.base import Indexed, Streamed
from tfmulti.data.sources.subsets import Subset
from tfmulti.errors import Error

_SIDES = {"training": [False], "validation": [True], "both": [False, True]}


def _image_size(value: object) -> tuple[int, int]:
    pair = (value, value) if is_whole(value) else value
    if (
        not isinstance(pair, list | tuple)
        or len(pair) != 2
        or not all(is_whole(n, 1) for n in pair)
    ):
        raise Error(f"image_size is {value!r}. It takes (height, width), such as (224, 224).")
    return int(pair[0]), int(pair[1])


def _paths(source: Data) -> list[str] | None:
    """The paths or globs that `source` is, if it is any."""
    given = source if isinstance(source, list | tuple) else [source]
    if given and all(isinstance(path, str | bytes | os.PathLike) for path in given):
        return [os.path.expanduser(os.fsdecode(path)) for path in given]
    return None


def _listed_paths(source: Iterator[object]) -> list[str]:
    """The paths of `Path.glob(...)` or the like, by name: a folder lists them in any order."""
    first = list(itertools.islice(source, 1))
    if not (_paths(first) and (paths := _paths([*first, *source]))):
        found = "is empty" if not first else "yields something else than paths"
        raise Error(
            f"The iterator {found}. tfmulti.dataset takes an iterator of TFRecord files, such as "
            "Path('data').glob('*.tfrecord'). For examples, use tf.data.Dataset.from_generator."
        )
    return sorted(paths)


def _open(source: Data, image_size: object) -> tuple[Indexed | Streamed, list[str] | None]:
    """The source, and its class names if it has any."""
    if isinstance(source, Iterator) and not isinstance(source, tf.data.Iterator):
        source = _listed_paths(source)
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


def _subsets(share: float | None, subset: str | None, seed: int | None) -> list[Subset | None]:
    if share is not None and not (isinstance(share, numbers.Real) and 0 <= float(share) < 1):
        raise Error(f"validation_split is {share!r}. It takes a share below 1, such as 0.2.")
    if not share and subset is None:
        return [None]
    if not share:
        raise Error(f"subset={subset!r} needs a validation_split, such as validation_split=0.2.")
    if not isinstance(subset, str) or subset not in _SIDES:
        raise Error(
            f'subset is {subset!r}. With validation_split it takes "training", "validation", or '
            '"both" for the pair of them.'
        )
    mixed = draws.mix("split", int(seed or 0))
    return [Subset(float(share), mixed, validation) for validation in _SIDES[subset]]


def dataset(
    source: Data,
    *,
    batch_size: int,
    shuffle: bool = False,
    seed: int | None = None,
    parse: NestFunction | None = None,
    cache: bool = False,
    image_size: int | tuple[int, int] | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
) -> tf.data.Dataset | tuple[tf.data.Dataset, tf.data.Dataset]:
    """A parallel, prefetched dataset of global batches, in which each example comes once an epoch.

    Args:
        source: Arrays or a nest of them, an unbatched `tf.data.Dataset`, TFRecord files (a path,
            a glob, a list or an iterator), or a folder with a subfolder of images for each class.
        batch_size: The examples of one step, over all devices and workers. The last batch may be
            short.
        shuffle: Whether each epoch has a new order.
        seed: Makes those orders repeat.
        parse: Maps one example or record, in parallel on the host.
        cache: Whether to keep the parsed examples in memory after the first epoch.
        image_size: The (height, width) that a folder's images are resized to.
        validation_split: The share of the examples to hold out. `seed` decides which they are.
        subset: "training", "validation", or "both" for the pair, of which only the first is
            shuffled.

    Returns:
        The dataset. For a folder it yields uint8 images and int32 labels, and has `class_names`.

    Example:
        >>> import numpy as np
        >>> import tfmulti
        >>> x, y = np.zeros((10, 4), "float32"), np.arange(10)
        >>> with tfmulti.scope():
        ...     batches = tfmulti.dataset((x, y), batch_size=4, shuffle=True, seed=0)
        >>> [len(labels) for _, labels in batches]
        [4, 4, 2]
    """
    batch_size = whole_number("batch_size", batch_size)
    if seed is not None and not is_whole(seed):
        raise Error(f"seed is {seed!r}. It takes a whole number or None.")
    if parse is not None and not callable(parse):
        raise Error(f"parse is {parse!r}. It takes a function from one record to one example.")
    for name, value in ("shuffle", shuffle), ("cache", cache):
        if value not in (True, False):
            raise Error(f"{name} is {value!r}. It takes True or False.")
    subsets = _subsets(validation_split, subset, seed)
    iterators.install()
    with tf.init_scope(), tf.device("CPU:0"):
        opened, class_names = _open(source, image_size)
        keys = [Key.of(None if seed is None else int(seed)) if shuffle else None, None]
        results = [
            DatasetPlan(opened, batch_size, key, parse, bool(cache), side).build()
            for side, key in zip(subsets, keys, strict=False)
        ]
    if class_names is not None:
        for result in results:
            result.class_names = class_names
    return tuple(results) if subset == "both" else results[0]
