"""Random draws of an on-device map that differ between examples, replicas and steps.

A Keras layer or a `tf.random.Generator` keeps its seed in one variable, which replicas would race
for, and which gives one seed for a whole vectorized batch. So each read of such a variable becomes
a random op, seeded by what the variable held. Then every random op gets a seed for each replica.
Equal seeds stay equal, so an image and its mask that are flipped with one seed stay together.
"""

import dataclasses
import hashlib

import tensorflow as tf

from tfmulti.data.maps import programs
from tfmulti.data.maps.programs import Program, Replay
from tfmulti.partition import effects
from tfmulti.partition.rules import random

_FRESH = "fresh_seed"


def mix(*values: object) -> int:
    """A seed above zero that depends on all the values, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:7], "big") + 1


def is_draw(op: tf.Operation) -> bool:
    return effects.of(op.type) is effects.Effect.DRAW


def is_fresh(seed: tf.Tensor) -> bool:
    """Whether `seed` comes from a generator and constants, and from nothing else."""
    waiting, seen = [seed.op], set()
    while waiting:
        op = waiting.pop()
        if op not in seen:
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    sources = [op for op in seen if is_draw(op) or not (op.inputs or op.type == "Const")]
    return bool(sources) and all(op.name.rpartition("/")[2].startswith(_FRESH) for op in sources)


@dataclasses.dataclass
class _Generator:
    """Stands where the handle of a generator's variable stood."""

    state: list[int]
    uses: int = 0

    def read(self) -> tf.Tensor:
        return tf.raw_ops.RandomUniformInt(
            shape=[len(self.state)],
            minval=tf.constant(0, tf.int64),
            maxval=tf.constant(2**31 - 1, tf.int64),
            seed=mix(self.state),
            seed2=self.uses,
            name=_FRESH,
        )


class _WithoutGenerators(Replay):
    def emit(
        self, op: tf.Operation, inputs: list[tf.Tensor | _Generator]
    ) -> list[tf.Tensor | _Generator]:
        generator = inputs[0] if inputs else None
        if not isinstance(generator, _Generator) or op.type not in _USES:
            return super().emit(op, inputs)
        if op.type == "Identity":
            return [generator]
        results = [generator.read()] if op.outputs else []
        if op.type != "ReadVariableOp":
            generator.uses += 1
        return results


_USES = ("Identity", "ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp", "RngReadAndSkip")


def without_generators(program: Program) -> Program:
    """The same program with no calls, in which random ops have replaced the seed variables."""
    generators = {}
    with tf.init_scope():
        for variable in program.function.graph.variables:
            for copy in getattr(variable, "values", [variable]):
                if random.is_generator(copy):
                    state = copy.numpy()
                    generators[id(copy.handle)] = _Generator(state.tolist())
                    # Another dataset made with the same layer must not repeat these draws.
                    state[1] += 1
                    copy.assign(state)
    ops = programs.operations(program.function.graph)
    if not generators and not any(op.type in programs.CALLS for op in ops):
        return program
    captured = [generators.get(id(each), each) for each in program.function.captured_inputs]
    return program.retraced(
        lambda tensors: _WithoutGenerators().run(program.function.graph, [*tensors, *captured])
    )


class Reseeded(Replay):
    """Gives every seeded random op the stream that `salt` names."""

    def __init__(self, *salt: int) -> None:
        self._salt = salt

    def attrs(self, op: tf.Operation) -> dict[str, tf.compat.v1.AttrValue]:
        attrs = super().attrs(op)
        # With both seeds at zero, each kernel takes its own seed from the system.
        if is_draw(op) and (attrs["seed"].i or attrs["seed2"].i):
            attrs["seed2"] = tf.compat.v1.AttrValue(i=mix(attrs["seed2"].i, self._salt))
        return attrs
