"""Where the cuts go."""

import itertools
import runpy
from pathlib import Path

import keras
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import tfmulti
from tests.model_parallel import kit
from tfmulti.model_parallel import plan
from tfmulti.model_parallel.plan import Unit


def sums(costs, cuts):
    return [sum(costs[a:b]) for a, b in itertools.pairwise([0, *cuts, len(costs)])]


@settings(deadline=None)
@given(st.lists(st.integers(0, 10**11), min_size=1, max_size=8), st.integers(1, 4))
def test_no_other_cuts_give_a_smaller_largest_stage(costs, parts):
    parts = min(parts, len(costs))
    cuts = plan.partition(costs, parts)
    every = list(itertools.combinations(range(1, len(costs)), parts - 1))
    assert tuple(cuts) in every
    assert max(sums(costs, cuts)) == min(max(sums(costs, other)) for other in every)


def test_the_rest_is_even_beside_one_huge_layer():
    assert plan.partition([100, 1, 1, 1, 1], 3) == [1, 3]


def units(*paths):
    return [Unit(tuple(path.split("/")), anchor) for anchor, path in enumerate(paths)]


@pytest.mark.parametrize(
    ("names", "cuts"), [(["two"], [2]), (["two/x", "y"], [1, 2]), (["x"], [4]), ([], [])]
)
def test_names(names, cuts):
    assert plan.named_cuts(units("one/x", "one/y", "two/x", "two/z", "x"), names) == cuts


@pytest.mark.parametrize(
    ("names", "message"),
    [(["x"], "one/x, two/x"), (["two", "two/x"], "the same cut"), (["tied"], "shares weights")],
)
def test_bad_names(names, message):
    with pytest.raises(tfmulti.Error, match=message):
        plan.named_cuts([*units("in", "one/x", "two/x"), Unit(("tied",), anchor=0)], names)


def test_the_plan_counts_and_prints():
    def build():
        model = kit.mlp()
        model.get_layer("c").trainable = False
        model.get_layer("c").name = "[bold]c"
        return model

    with kit.scope():
        model = tfmulti.split_model(build, at="[bold]c", batch_size=10)
    first, last = model.split_plan.stages
    assert (first.layers, first.parameters, last.parameters) == (("a", "b"), 79, 16)
    assert first.bytes == 4 * (79 * 4 + 10 * (6 + 7))
    assert last.bytes == 4 * (16 + 10 * 2)
    rows = [row.split() for row in str(model.split_plan).splitlines()]
    assert rows[1][1:6] == ["a", "to", "b", "2", "79"]
    assert rows[2][1:4] + rows[2][-2:] == ["[bold]c", "1", "16", "144", "bytes"]


def test_activations_are_followed_through_free_dimensions_and_into_layers():
    def build():
        x = keras.Input((None, 2))
        y = layers.MaxPooling1D(4)(x)
        return keras.Model(x, layers.MultiHeadAttention(3, 1)(y, y))

    with kit.scope():
        pool, attention = tfmulti.split_model(build, batch_size=1).split_plan.stages
    assert pool.activation_bytes == 4 * 32 * 2
    assert attention.activation_bytes > 4 * 3 * 32 * 32


def xception():
    return keras.applications.Xception(weights=None)


def transformer():
    example = Path(__file__).parents[2] / "examples" / "model_parallel.py"
    return runpy.run_path(str(example))["transformer"]()


@pytest.mark.parametrize("build", [pytest.param(xception, marks=pytest.mark.thorough), transformer])
def test_no_device_holds_over_a_quarter_more_than_its_share(build):
    model = build()
    for devices in (2, 4):
        with kit.scope(devices):
            stages = tfmulti.split_model(model).split_plan.stages
        assert len(stages) == devices
        assert max(s.bytes for s in stages) <= 1.25 * sum(s.bytes for s in stages) / devices
        for stage in stages:
            held = [w for w in model.weights if kit.device(w) == kit.device(stage.device)]
            assert sum(4 * w.shape.num_elements() for w in held) == stage.weight_bytes
