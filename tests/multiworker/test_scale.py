"""Many workers, and large tensors."""

import numpy as np
import psutil
import pytest
import tensorflow as tf

from tests.multiworker.forks import loopback
from tfmulti.multiworker import transport


@pytest.mark.core
def test_tensors_of_every_kind_are_unpacked_as_they_were_packed():
    numbers = np.arange(6).reshape(2, 3)
    kinds = (tf.bool, tf.int8, tf.uint64, tf.bfloat16, tf.float16, tf.float64, tf.complex64)
    texts = tf.constant([[b"", b"a\0"], ["é".encode(), b"\n\xff"]])
    dense = [*(tf.cast(numbers, kind) for kind in kinds), texts, texts[0, 0], texts[:0]]
    dense += [tf.constant(1.5), tf.zeros((0, 3)), tf.transpose(numbers)]
    ragged, sparse = tf.ragged.constant([["a"], [], ["b", ""]]), tf.sparse.from_dense(numbers)
    *got, got_ragged, got_sparse = transport.unpack(transport.pack([*dense, ragged, sparse]))
    for each, want in zip(got, dense, strict=True):
        assert (each.dtype, each.shape) == (want.dtype, want.shape)
        np.testing.assert_array_equal(each, want)
    assert got_ragged.to_list() == ragged.to_list()
    np.testing.assert_array_equal(tf.sparse.to_dense(got_sparse), numbers)


@pytest.mark.thorough
def test_twelve_workers_keep_the_order_of_examples(forks, tmp_path):
    with forks.workers(tmp_path, loopback(12), ["order"]) as workers:
        for worker in workers:
            for name, (got, want) in worker.result("order").items():
                np.testing.assert_allclose(got, want, atol=1e-5, err_msg=name)


@pytest.mark.thorough
def test_a_variable_of_over_2_gib_starts_from_the_chiefs_value_and_trains(forks, tmp_path):
    if psutil.virtual_memory().available < 15 << 30:
        pytest.skip("needs 15 GiB of free memory")
    with forks.workers(tmp_path, loopback(2), ["large_variable"]) as workers:
        for worker in workers:
            np.testing.assert_allclose(worker.result("large_variable"), [0.9, 1.0, 0.9])
