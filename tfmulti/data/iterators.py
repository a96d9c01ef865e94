"""Let a `tf.train.Checkpoint` hold an iterator over a `tfmulti.dataset`.

tf.data would refuse its Python functions, which keep nothing but the orders. It would also lose
the next pass's order once it has prefetched this pass's last batch.
"""

import functools
import json

import tensorflow as tf

from tfmulti.aliases import Original
from tfmulti.compat import checkpoints
from tfmulti.compat.patching import patches
from tfmulti.data import builders


@functools.cache
def install() -> None:
    patches.install({"OwnedIterator._create_iterator": _new_iterator})


def _new_iterator(
    original: Original[None], iterator: tf.data.Iterator, dataset: tf.data.Dataset
) -> None:
    original(iterator, dataset)
    if not (tf.executing_eagerly() and builders.within(dataset)):
        return
    orders = builders.orders(dataset)

    def describe() -> str:
        return json.dumps([order.state() for order in orders]) if orders else ""

    def resume(text: str) -> None:
        for order, state in zip(orders, json.loads(text), strict=True):
            order.resume(state)

    checkpoints.save_with(iterator, describe, resume)
