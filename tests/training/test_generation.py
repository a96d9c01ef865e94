"""`generate` runs as a step, and gives one device's tokens.

`Writer` generates as keras-hub's models do. `make test-peers` runs the same tests on one of those.
"""

import contextlib
import functools
import importlib.util

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import distribution, layers, ops

import tfmulti
from tests.training.kit import on, plain
from tests.training.meshes import mesh
from tfmulti.devices import shards

VOCABULARY, WIDTH, LENGTH = 64, 32, 10
_IS_GIVEN = np.arange(LENGTH) < np.array([3, 4, 2, 3, 5])[:, None]
PROMPTS = {
    "token_ids": np.random.default_rng(0).integers(1, VOCABULARY, (5, LENGTH), "int32") * _IS_GIVEN,
    "padding_mask": _IS_GIVEN,
}
STOPS = tuple(range(0, VOCABULARY, 3))
LAYOUTS = {
    ".*tokens/embeddings": ("model", "batch"),
    ".*up/kernel": ("batch", "model"),
    ".*down/kernel": ("model", "batch"),
}
needs_hub = pytest.mark.skipif(not importlib.util.find_spec("keras_hub"), reason="make test-peers")
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SMALLEST", 256)


class Writer(keras.Model):
    def __init__(self):
        super().__init__()
        self.tokens = layers.Embedding(VOCABULARY, WIDTH, name="tokens")
        self.up, self.down = layers.Dense(128, "tanh", name="up"), layers.Dense(WIDTH, name="down")
        self.seed, self.generate_function = keras.random.SeedGenerator(3), None
        self(np.ones(1, "int32"))

    def call(self, tokens):
        return self.down(self.up(self.tokens(tokens))) @ ops.transpose(self.tokens.embeddings)

    def generate_step(self, inputs, stop_token_ids):
        is_given = inputs["padding_mask"]

        def goes_on(tokens, _):
            stops = (tokens[..., None] == tf.constant(stop_token_ids)) & ~is_given[..., None]
            return ~ops.all(ops.any(stops & (tokens[..., None] > 0), (1, 2)))

        def add_token(tokens, index):
            drawn = keras.random.categorical(self(tokens[:, index - 1]), 1, "int32", self.seed)
            kept = ops.where(is_given[:, index], tokens[:, index], drawn[:, 0])
            return ops.slice_update(tokens, [0, index], kept[:, None]), index + 1

        first = ops.min(ops.sum(ops.cast(is_given, "int32"), 1))
        done = ops.while_loop(goes_on, add_token, (inputs["token_ids"], first), LENGTH - first)
        return {"token_ids": done[0]}

    def make_generate_function(self):
        if self.generate_function is None:
            self.generate_function = tf.function(self.generate_step, jit_compile=self.jit_compile)
        return self.generate_function

    def generate(self, inputs, stop_token_ids):
        return self.make_generate_function()(inputs, stop_token_ids=stop_token_ids)


def gemma():
    import keras_hub

    sizes = {"hidden_dim": WIDTH, "intermediate_dim": 256, "head_dim": 8}
    heads = {"num_query_heads": 4, "num_key_value_heads": 4}
    backbone = keras_hub.models.GemmaBackbone(VOCABULARY, num_layers=1, **heads, **sizes)
    return keras_hub.models.GemmaCausalLM(backbone, preprocessor=None)


def hub_mesh(shape):
    @contextlib.contextmanager
    def scope():
        import keras_hub

        with on(4)():
            devices = distribution.DeviceMesh(shape, ("batch", "model"))
            layouts = keras_hub.models.GemmaBackbone.get_layout_map(devices)
            with distribution.ModelParallel(layout_map=layouts).scope():
                yield

    return scope


def generated(scope, build, **options):
    """The model, and its tokens in two calls."""
    with scope():
        model = build()
    draws = np.random.default_rng(1)
    model.set_weights([draws.normal(0, 0.4, weight.shape) for weight in model.weights])
    model.compile(**options)
    return model, [model.generate(PROMPTS, stop_token_ids=STOPS)["token_ids"] for _ in range(2)]


def summary(model):
    step = model.make_generate_function()
    [partitioned] = step.runner(step.group(), keywords=True).partitioned
    return partitioned.summary


def assert_no_weight_travels(model):
    """The largest activation has a row of the widest layer for each token of each prompt."""
    found = summary(model)
    assert found.split_share > 0.99 or not found.split_work
    assert not found.fallback
    assert max(found.traffic) < 4 * WIDTH * 128


SCOPES = {
    "copies": on(2),
    "shards": on(3, shard="weights"),
    "1x4": mesh((1, 4), LAYOUTS),
    "2x2": mesh((2, 2), LAYOUTS),
}


@pytest.mark.parametrize(
    ("name", "xla"),
    [
        *(("copies", True), ("shards", False), pytest.param("2x2", True, marks=pytest.mark.slow)),
        *(thorough("shards", True), thorough("1x4", True), thorough("2x2", False)),
    ],
)
def test_seeded_sampling_with_stop_tokens(name, xla, monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", str(xla))
    model, got = generated(SCOPES[name], Writer, jit_compile=xla)
    _, want = generated(plain, Writer, jit_compile=xla)
    np.testing.assert_array_equal(got, want)
    assert not np.array_equal(*want)
    assert_no_weight_travels(model)


def test_a_model_from_outside_generates_on_the_devices_once_it_is_mirrored():
    model, want = generated(plain, Writer)
    with on(2)():
        tfmulti.mirror(model)
    model.seed.state.assign([3, 0])
    np.testing.assert_array_equal(model.generate(PROMPTS, STOPS)["token_ids"], want[0])
    assert summary(model).split_work


@needs_hub
@pytest.mark.parametrize(
    ("scope", "sampler", "xla"),
    [
        (on(2), "top_k", True),
        (on(3, shard="weights"), "beam", False),
        (hub_mesh((2, 2)), "greedy", False),
        thorough(hub_mesh((1, 4)), "beam", True),
        thorough(hub_mesh((2, 2)), "top_k", True),
        thorough(on(3, shard="weights"), "top_p", True),
    ],
)
def test_a_model_of_keras_hub(scope, sampler, xla):
    from keras_hub import samplers

    make = {
        "greedy": samplers.GreedySampler,
        "beam": functools.partial(samplers.BeamSampler, 2),
        "top_k": functools.partial(samplers.TopKSampler, 5, seed=3),
        "top_p": functools.partial(samplers.TopPSampler, 0.8, seed=3),
    }[sampler]
    model, got = generated(scope, gemma, sampler=make(), jit_compile=xla)
    _, want = generated(plain, gemma, sampler=make(), jit_compile=xla)
    np.testing.assert_array_equal(got, want)
    assert_no_weight_travels(model)
