"""Each stage is on its device and only there, as the variables and the partitioned graph show."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

import tfmulti
from tests.model_parallel import kit
from tests.model_parallel.kit import device, floats, mlp
from tfmulti.compat.state import variables

EXAMPLES = 6


def plain_homes(held):
    assert not any(map(variables.strategy_of, held))
    return [device(variable) for variable in held]


def weight_homes(model):
    return [device(stage.device) for stage in model.split_plan.stages for _ in ("kernel", "bias")]


def everything():
    inner = optimizers.AdamW(
        global_clipnorm=1.0, use_ema=True, ema_overwrite_frequency=2, gradient_accumulation_steps=2
    )
    return optimizers.LossScaleOptimizer(inner)


@pytest.mark.core
@pytest.mark.parametrize(("micro_batches", "optimizer"), [(1, everything), (3, optimizers.Adam)])
def test_the_partitioned_graph(path, micro_batches, optimizer):
    with kit.scope(3):
        model = tfmulti.split_model(
            lambda: mlp(kernel_regularizer="l2", kernel_constraint="max_norm"),
            micro_batches=micro_batches,
        )
        model.compile(optimizer(), "mse")
    x, y = floats(15, 4), floats(15, 2)
    graph, parts = kit.placed_graph(lambda: model.train_on_batch(x, y))
    devices = [device(stage.device) for stage in model.split_plan.stages]
    assert len(set(devices)) == 3
    assert plain_homes(model.weights) == weight_homes(model)
    home = {tuple(weight.shape): device(weight) for weight in model.weights}
    slots = [v for v in model.optimizer.variables if v.ndim]
    assert len(slots) >= 2 * len(model.weights)
    assert plain_homes(slots) == [home[tuple(slot.shape)] for slot in slots]

    for name, own in zip("abc", devices, strict=True):
        products = {
            where: [
                n.name
                for n in part.node
                if "MatMul" in n.op and re.search(f"/{name}(_\\d)?/", n.name)
            ]
            for where, part in parts.items()
        }
        backward = [each for each in products[own] if each.startswith("gradient")]
        assert len(products[own]) - len(backward) == micro_batches
        assert len(backward) == micro_batches * (1 if name == "a" else 2)
        assert [where for where, found in products.items() if found] == [own]

    # Whatever has a weight's shape, be it gradient, penalty or update, is on that weight's device.
    shaped = [
        x
        for op in graph.get_operations()
        for x in op.outputs
        if x.dtype.is_floating and x.shape.rank == 2 and tuple(x.shape) in home
    ]
    assert len(shaped) > 30
    assert [x.name for x in shaped if device(x.device) != home[tuple(x.shape)]] == []
    # Only examples of the batch and single numbers travel.
    for x in kit.transfers(graph):
        assert x.shape.num_elements() == 1 or x.shape[0] in (15, 15 // micro_batches), x


def test_a_recurrent_layers_loops_stay_on_its_device():
    def build():
        return keras.Sequential(
            [keras.Input((3, 4)), layers.Dense(3), layers.SimpleRNN(5), layers.Dense(2)]
        )

    with kit.scope(3):
        model = tfmulti.split_model(build, micro_batches=2)
        kit.sgd(model)
    _, parts = kit.placed_graph(lambda: model.train_on_batch(floats(4, 3, 4), floats(4, 2)))
    loops = [where for where, part in parts.items() if any(n.op == "Enter" for n in part.node)]
    assert loops == [device(model.split_plan.stages[1].device)]


def test_micro_batches_overlap_and_take_turns_on_each_device():
    with kit.scope():
        model = tfmulti.split_model(mlp, at="c", micro_batches=2)
        kit.sgd(model)
    graph, _ = kit.placed_graph(lambda: model.train_on_batch(floats(8, 4), floats(8, 2)))

    def products(layer, backward):
        """The first one of each micro-batch."""
        found = [
            op
            for op in graph.get_operations()
            if "MatMul" in op.type
            and re.search(f"/{layer}(_\\d)?/", op.name)
            and op.name.startswith("gradient") == backward
            and op.outputs[0].shape[0] == 4
        ]
        return sorted(found, key=lambda op: len(before(op)))

    def before(op):
        seen, pending = set(), [op]
        while pending:
            for earlier in {
                *(x.op for x in pending[-1].inputs),
                *pending.pop().control_inputs,
            } - seen:
                seen.add(earlier)
                pending.append(earlier)
        return seen

    for first, second, backward in (("b", "c", False), ("c", "b", True)):
        (early_0, early_1), (late_0, late_1) = products(first, backward), products(second, backward)
        assert late_0 not in before(early_1)
        assert early_1 not in before(late_0)
        if not backward:
            assert early_0 in before(early_1)
            assert late_0 in before(late_1)
    sums = [
        op for op in graph.get_operations() if op.type == "AddN" and op.outputs[0].shape == (6, 7)
    ]
    assert not sums, "the gradients of all micro-batches are held at once"


def test_the_function_builds_on_the_host(monkeypatch):
    monkeypatch.setenv("TFMULTI_REHEARSE", "true")
    seen = []

    def build():
        assert not tf.distribute.has_strategy()
        model = mlp()
        seen.extend(plain_homes(model.weights))
        return model

    with kit.scope(3):
        model = tfmulti.split_model(build)
    assert set(seen) == {"CPU:0"}
    assert plain_homes(model.weights) == ["CPU:1"] * 2 + ["CPU:2"] * 2 + ["CPU:3"] * 2


def test_factored_slots_follow_their_weights():
    with kit.scope(3):
        model = tfmulti.split_model(mlp)
        model.compile(optimizers.Adafactor(), "mse")
    model.train_on_batch(floats(EXAMPLES, 4), floats(EXAMPLES, 2))
    for slots in (model.optimizer._r, model.optimizer._c, model.optimizer._v):
        assert plain_homes(slots[::2]) == weight_homes(model)[::2]


@pytest.mark.parametrize("inside", [False, True])
def test_a_trained_model_is_split_with_its_optimizer(inside):
    def start():
        model = kit.seeded(mlp)()
        model.compile("adam", "mse", metrics=[keras.metrics.MeanAbsoluteError()])
        kit.fit(model, data, epochs=1)
        return model

    data = kit.one_batch()
    plain, model = start(), None if inside else start()
    with kit.scope(3):
        model = model or start()
        assert tfmulti.split_model(model) is model
        history = kit.fit(model, data)
    kit.assert_close(history, kit.fit(plain, data))
    kit.assert_close(model.get_weights(), plain.get_weights())
    assert plain_homes(model.weights) == weight_homes(model)
    assert plain_homes(model.optimizer.variables[2:]) == np.repeat(weight_homes(model), 2).tolist()
