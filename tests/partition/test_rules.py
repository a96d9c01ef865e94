"""Every rule against its op run whole, forward and backward."""

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies

from tests.partition.cases import FAMILIES, GATHERED, Setup
from tests.partition.kit import COUNTS, Step, seeded, uniform
from tfmulti.partition.rules import RULES, random

SETUPS = strategies.builds(
    Setup,
    counts=COUNTS,
    unknown=strategies.sampled_from(["", "b", "bm"]),
    axis=strategies.integers(0, 2),
    runs=strategies.integers(1, 2),
    inner=strategies.integers(1, 2),
    m=strategies.integers(1, 4),
    n=strategies.integers(2, 4),
)
EXAMPLES = [4, pytest.param(40, marks=pytest.mark.thorough)]


@pytest.mark.parametrize("examples", EXAMPLES)
@pytest.mark.parametrize("family", [*FAMILIES, "gathered"])
@pytest.mark.slow
def test_ops_give_on_slices_what_they_give_whole(family, examples):
    @seeded(examples)
    @hypothesis.given(SETUPS)
    def check(setup):
        setup.step(FAMILIES.get(family, GATHERED)).check()

    check()


@pytest.mark.parametrize(
    "setup", [Setup(axis=1), Setup(unknown="b", inner=2)], ids=["fixed", "any"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_ops_with_a_rule_gather_nothing(family, setup):
    assert setup.step(FAMILIES[family]).check().gathers == []


def test_every_rule_has_a_case():
    covered = {*DRAWS, *(name for name in RULES if name.startswith("CudnnRNN"))}  # in test_cudnn.py
    for cases in FAMILIES.values():
        covered |= {op.type for op in Setup().step(cases).ops.walk()}
    assert RULES.keys() - covered == set()


def _counted(name, **given):
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=[1, 2])
    return lambda shape: getattr(tf.raw_ops, name)(
        shape=shape, key=key, counter=counter, alg=1, **given
    )


def _seeded(name, **given):
    return lambda shape: getattr(tf.raw_ops, name)(shape=shape, seed=[1, 2], **given)


def _stateless(name):
    given = {"minval": 0, "maxval": 99} if "mInt" in name else {}
    given |= {"dtype": tf.int64} if "Full" in name else {}
    given |= {"alpha": 0.5} if "Gamma" in name else {}
    given |= {"lam": 2.0, "dtype": tf.int32} if "Poisson" in name else {}
    given |= {"counts": 5.0, "probs": 0.5} if "Binomial" in name else {}
    has_key = name.endswith(("V2", "V3")) and name != "StatelessRandomGammaV2"
    return (_counted if has_key else _seeded)(name, **given)


STATELESS = f"{random.COUNTED} {random.SLICED}".split()
STATEFUL = {
    "RandomStandardNormal": lambda x: tf.random.normal(tf.shape(x), seed=1),
    "RandomUniform": lambda x: tf.random.uniform(tf.shape(x), seed=1),
    "RandomUniformInt": lambda x: tf.random.uniform(tf.shape(x), 0, 99, tf.int32, seed=1),
    "TruncatedNormal": lambda x: tf.random.truncated_normal(tf.shape(x), seed=1),
    "RandomGamma": lambda x: tf.random.gamma([], x, seed=1),
    "RandomPoissonV2": lambda x: tf.random.poisson(tf.shape(x), 9.0, seed=1),
    "Multinomial": lambda x: tf.random.categorical(tf.zeros_like(x), 50, seed=1),
}
DRAWS = [*STATELESS, *STATEFUL, "StatelessMultinomial"]


@seeded(8)
@hypothesis.given(COUNTS, strategies.integers(1, 5), strategies.sampled_from(["", "b", "bm"]))
def test_draws_with_a_seed_tensor_are_those_of_one_device(counts, m, unknown):
    def draw(x):
        drawn = {name: _stateless(name)(tf.shape(x)) for name in STATELESS}
        drawn["double"] = _counted("StatelessRandomNormalV2", dtype=tf.float64)(tf.shape(x))
        drawn["turned"] = tf.transpose(_stateless(STATELESS[0])(tf.reverse(tf.shape(x), [0])))
        drawn["classes"] = tf.random.stateless_categorical(x, 1, [1, 2])
        return {name: each * tf.ones_like(x, each.dtype) for name, each in drawn.items()}

    inputs = [uniform("bm", b=sum(counts), m=m)]
    assert Step(draw, inputs, counts, unknown).check(tolerance=0).gathers == []


@pytest.mark.parametrize("name", STATEFUL)
@seeded(3)
@hypothesis.given(COUNTS, strategies.sampled_from(["", "b"]))
def test_no_two_examples_get_the_same_stateful_draw(name, counts, unknown):
    step = Step(STATEFUL[name], [uniform("bm", b=sum(counts), m=50)], counts, unknown)
    [drawn], _ = step.run()
    assert name in {op.type for op in step.ops.ops}
    assert np.unique(drawn, axis=0).shape == (sum(counts), 50)
    assert step.gathers == []
