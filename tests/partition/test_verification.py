"""Put faults back into the passes. The verifier must catch each, and a plainer plan must run."""

import pytest
import tensorflow as tf

import tfmulti
from tests.partition import test_state
from tests.partition.steps import assert_matches, normal
from tests.training.kit import on
from tfmulti.partition import control_flow, partial_sums, partitioner, pinning
from tfmulti.partition.layouts import PARTIAL, REPLICATED
from tfmulti.partition.lowering import collectives, stretches
from tfmulti.partition.rules import RULES
from tfmulti.partition.verification.fault import FaultError


def over_a_dataset():
    total = tf.Variable(0.0)

    def add(x):
        for row in tf.data.Dataset.from_tensor_slices(x):
            total.assign_add(row[0])
        return x + total

    return add


def teacher():
    average = tf.Variable(1.0)
    return lambda x: average.assign(0.9 * average) + 0


def unpinned(patch):
    patch.setattr(pinning, "needed", lambda *_: set())


def postponed_too_far(patch):
    usual = stretches._postpone_idle
    patch.setattr(stretches, "_postpone_idle", lambda *given: usual(*given[:3], 99))


def any_sum_carried(patch):
    patch.setattr(partial_sums, "only_accumulates", lambda *_: True)


def condition_in_place(patch):
    patch.setattr(control_flow, "_needs_all_devices", lambda _: False)


def unordered(patch):
    usual = collectives.issue
    patch.setattr(collectives, "issue", lambda *given: usual(*given[:4], None))


def tanh_is_linear(patch):
    patch.setitem(partial_sums._LINEAR, "Tanh", slice(1))


def sum_of_one_slice(patch):
    usual = RULES["Sum"]

    def rule(site):
        found = usual(site)
        found.otherwise = REPLICATED if found.otherwise is PARTIAL else None
        return found

    patch.setitem(RULES, "Sum", rule)


def two_dtypes(x):
    return tf.reduce_sum(x), tf.reduce_sum(tf.cast(x, tf.float64))


FAULTS = {
    unpinned: (over_a_dataset, False, "some of a variable's copies"),
    postponed_too_far: (teacher, True, "some of a variable's copies"),
    any_sum_carried: (lambda: test_state.newton_schulz, False, "feeds a partial sum back"),
    condition_in_place: (lambda: test_state.halved_until_all_done, False, "has a collective"),
    unordered: (lambda: two_dtypes, False, "need not wait"),
    tanh_is_linear: (lambda: lambda x: tf.tanh(tf.reduce_sum(x)), False, "not linear"),
    sum_of_one_slice: (lambda: lambda x: tf.reduce_sum(x), False, "taken for whole"),
}


@pytest.mark.parametrize("path", ["rehearsal"], indirect=True)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught_and_the_step_runs_right_all_the_same(fault, path, monkeypatch):
    make, xla, message = FAULTS[fault]
    fault(monkeypatch)
    with on(2)(), pytest.raises(FaultError, match=message):
        tfmulti.step(make(), jit_compile=xla)(normal(30, 4))
    monkeypatch.setattr(partitioner, "STRICT", False)
    step = assert_matches(make, normal(30, 4), normal(30, 4), devices=2, xla=xla)
    assert message in str(tfmulti.explain(step, normal(30, 4)).fallback)
