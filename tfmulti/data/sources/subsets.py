"""Which examples `validation_split` holds out.

The choice goes by hashes that every machine and every release of TensorFlow computes alike, and
not by a random generator, so a model is never validated on what an earlier run trained it on.
"""

import dataclasses

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfmulti.errors import Error

_BUCKETS = 2**40


@dataclasses.dataclass(frozen=True)
class Subset:
    """One side of a split that holds out the `share` of the examples."""

    share: float
    seed: int
    validation: bool

    def numbers(self, size: int) -> NDArray[np.int64]:
        """The numbers of its examples among `size`, in rising order."""
        held_out = int(round(self.share * size, 5))  # as floats, 0.29 * 100 < 29
        if not held_out:
            raise Error(
                f"validation_split={self.share} of {size} examples leaves none for validation. "
                "Pass a larger share, or more examples."
            )
        pairs = np.stack([np.full(size, self.seed, "<i8"), np.arange(size, dtype="<i8")], axis=1)
        ranked = np.argsort(tf.fingerprint(pairs).numpy().view("<u8")[:, 0], kind="stable")
        return np.sort(ranked[:held_out] if self.validation else ranked[held_out:]).astype(np.int64)

    def holds(self, name: tf.Tensor) -> tf.Tensor:
        """Whether the examples with these names are in it, where their number is not known."""
        bucket = tf.strings.to_hash_bucket_strong(name, _BUCKETS, key=[self.seed, 1])
        return tf.equal(bucket < int(self.share * _BUCKETS), self.validation)
