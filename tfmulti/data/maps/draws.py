"""The random draws of a map that runs in the step.

A Keras layer or a `tf.random.Generator` keeps its seed in a variable, which the step moves on as
`map` would. A stateful `tf.random` op keeps its seed in its kernel, where no backup reaches it and
where every new trace starts it again. So it becomes a stateless op, seeded from a variable too.
"""

import dataclasses
import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfmulti.compat.graph import reading
from tfmulti.compat.state import mirrored
from tfmulti.compat.state.variables import copies
from tfmulti.data.maps import programs
from tfmulti.data.maps.programs import MapProgram, Replay
from tfmulti.devices import group as groups
from tfmulti.devices.group import HOST
from tfmulti.partition import effects
from tfmulti.partition.rules import random

# A stateful op whose `seed` is this plus `n` stands for draws from its program's generator `n`.
_OF_GENERATOR = 2**62
_USES = ("Identity", "ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp", "RngReadAndSkip")
_STATEFUL = {
    "StatelessMultinomial": "Multinomial",
    **{
        f"Stateless{stateless}{version}": stateful
        for version in ("", "V2")
        for stateless, stateful in [
            ("RandomNormal", "RandomStandardNormal"),
            ("RandomUniform", "RandomUniform"),
            ("RandomUniformInt", "RandomUniformInt"),
            ("TruncatedNormal", "TruncatedNormal"),
        ]
    },
}
_SEEDABLE = random.STREAMS | {"RandomShuffle"}


def mix(*values: object) -> int:
    """A seed above zero that depends on all the values, and is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(values).encode()).digest()[:7], "big") + 1


def is_draw(op: tf.Operation) -> bool:
    return effects.of(op.type) is effects.Effect.DRAW


def generators(program: MapProgram) -> list[tf.Variable]:
    """The variables in which the layers and generators of a program keep their seeds."""
    return [variable for variable in program.variables if random.is_generator(copies(variable)[0])]


def _number(variables: Sequence[tf.Variable], handle: tf.Tensor) -> int | None:
    """Which of the variables this is the handle of, or of any copy of."""
    owner = mirrored.container(handle)
    found = (n for n, v in enumerate(variables) if v is owner or copies(v)[0].handle is handle)
    return next(found, None)


@dataclasses.dataclass
class _Generator:
    """Stands where the handle of a generator's variable stood, in a program for one example."""

    number: int
    length: int
    uses: int = 0


class _ForEachExample(Replay):
    """Draws with stateful ops, for which `tf.vectorized_map` gives each example its own numbers.

    Seeds that were computed alike give equal draws, so an image and its mask stay together.
    """

    def __init__(self) -> None:
        # For what is made of seeds and constants alone: its generator, if any, and a digest.
        self._made: dict[int, tuple[int | None, int, tf.Tensor]] = {}

    def emit(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        if inputs and isinstance(inputs[0], _Generator) and op.type in _USES:
            return self._use(op, inputs[0])
        known = [self._made.get(id(operand)) for operand in inputs]
        seed = known[1 if op.type in random.SHAPED else 2] if op.type in _STATEFUL else None
        if seed and seed[0] is not None:
            return [_stateful(op, inputs, _OF_GENERATOR + seed[0], seed[1])]
        results = super().emit(op, inputs)
        is_pure = effects.of(op.type) is effects.Effect.NONE and not reading.subgraphs(op)
        if is_pure and None not in known and all(out.dtype.is_integer for out in op.outputs):
            given = [origin for origin in known if origin]
            generator = next((origin[0] for origin in given if origin[0] is not None), None)
            recipe = (op.type, programs.attributes(op), [origin[1] for origin in given])
            for index, result in enumerate(results[: len(op.outputs)]):
                self._made[id(result)] = generator, mix(recipe, index), result
        return results

    def _use(self, op: tf.Operation, generator: _Generator) -> list[Any]:
        if op.type == "Identity":
            return [generator]
        digest = mix(generator.uses)
        if op.type != "ReadVariableOp":
            generator.uses += 1
        if not op.outputs:
            return []
        seed = tf.raw_ops.RandomUniformInt(
            shape=[generator.length],
            minval=tf.constant(0, tf.int64),
            maxval=tf.constant(2**31 - 1, tf.int64),
            seed=_OF_GENERATOR + generator.number,
            seed2=digest,
        )
        self._made[id(seed)] = generator.number, digest, seed
        return [seed]


def _stateful(op: tf.Operation, inputs: list[tf.Tensor], seed: int, seed2: int) -> tf.Tensor:
    kind, dtype = _STATEFUL[op.type], op.outputs[0].dtype
    given = {"shape": inputs[0], "dtype": dtype}
    if kind == "Multinomial":
        given = {"logits": inputs[0], "num_samples": inputs[1], "output_dtype": dtype}
    elif kind == "RandomUniformInt":
        given = {"shape": inputs[0], "minval": inputs[-2], "maxval": inputs[-1]}
    return getattr(tf.raw_ops, kind)(**given, seed=seed, seed2=seed2)


def for_each_example(program: MapProgram) -> MapProgram:
    """A program for one example, in which stateful ops stand for the draws from generators."""
    variables = generators(program)
    if not variables:
        return program
    stand_ins = [_Generator(n, variable.shape[0]) for n, variable in enumerate(variables)]
    captured = [
        handle if (number := _number(variables, handle)) is None else stand_ins[number]
        for handle in program.function.captured_inputs
    ]
    graph = program.function.graph
    return program.retraced(lambda tensors: _ForEachExample().run(graph, [*tensors, *captured]))


def new_stream(chain: Sequence[MapProgram]) -> tf.Variable | None:
    """For the `tf.random` ops, if there are any: a salt for unseeded ones, and a count of steps."""
    ops = (op for program in chain for op in reading.operations(program.function.graph))
    seeds = [(op.get_attr("seed"), op.get_attr("seed2")) for op in ops if op.type in _SEEDABLE]
    if all(seed >= _OF_GENERATOR for seed, _ in seeds):
        return None
    salt = secrets.randbits(60) if (0, 0) in seeds else 0
    with tf.init_scope(), groups.outside_scope(), tf.device(HOST):
        return tf.Variable([salt, 0], trainable=False, dtype=tf.int64, name="seeds_of_maps")


@dataclasses.dataclass
class _Seed:
    """Stands where a variable's handle stood, so that the step reads it once and writes it once.

    Then nothing in the step waits for a write, and a step that fails leaves the seed as it was.
    """

    variable: tf.Variable
    value: tf.Tensor


class Drawing(Replay):
    """Plays the programs of one step. The host works out the seeds, where kernels want them."""

    def __init__(self, stream: tf.Variable | None) -> None:
        self._on_host: dict[int, tf.Tensor] = {}
        self._stream = None if stream is None else self._read(stream)
        self._seeds: list[_Seed] = []
        self._unseeded = 0  # ops so far
        self._passes: list[tf.Tensor] = []  # the counters of the loops around the current op

    def play(self, program: MapProgram, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        variables, graph = generators(program), program.function.graph
        numbers = [_number(variables, handle) for handle in program.function.captured_inputs]
        users = zip(numbers, graph.inputs[len(tensors) :], strict=True)
        plain = ("ReadVariableOp", "AssignVariableOp")
        # One that a branch or a loop uses stays a variable.
        kept = {n for n, handle in users if any(op.type not in plain for op in handle.consumers())}
        seeds = {n: self._read(each) for n, each in enumerate(variables) if n not in kept}
        self._seeds = list(seeds.values())
        pairs = zip(numbers, program.captured(), strict=True)
        captured = [handle if n is None else seeds.get(n, handle) for n, handle in pairs]
        results = self.run(graph, [*tensors, *captured])
        for seed in seeds.values():
            self._write(seed, moves_on=program.per_example)
        return results

    def finish(self) -> None:
        """After the last program."""
        if self._stream:
            self._write(self._stream, moves_on=True)

    def body(self, graph: tf.Graph, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        self._passes.append(inputs[0])
        results = super().body(graph, inputs)
        self._passes.pop()
        return results

    def emit(self, op: tf.Operation, inputs: list[Any]) -> list[Any]:
        if inputs and isinstance(seed := inputs[0], _Seed):
            if op.type == "AssignVariableOp":
                seed.value = inputs[1]
            return [seed.value] if op.outputs else []
        if op.type in _SEEDABLE:
            with tf.device(HOST):
                chosen = self._seed_for(op)
            return [_stateless(op, inputs, chosen)]
        if not self._is_on_seeds(op, inputs):
            return super().emit(op, inputs)
        with tf.device(HOST):
            results = super().emit(op, inputs)
        self._on_host.update({id(result): result for result in results})
        return results

    def _is_on_seeds(self, op: tf.Operation, inputs: list[tf.Tensor]) -> bool:
        others = [operand for operand in inputs if id(operand) not in self._on_host]
        return (
            len(others) < len(inputs)
            and all(out.dtype.is_integer for out in op.outputs)
            and not (op.type in random.STATELESS or reading.subgraphs(op))
            and all(tf.get_static_value(other) is not None for other in others)
        )

    def _seed_for(self, op: tf.Operation) -> tf.Tensor:
        first, second = op.get_attr("seed"), op.get_attr("seed2")
        if first >= _OF_GENERATOR:
            state, offset = self._seeds[first - _OF_GENERATOR].value, second
            seed = tf.stack([tf.reduce_sum(state[::2]), state[1]])
        elif first or second:
            assert self._stream
            seed, offset = self._stream.value * [0, 1], mix(first, second)
        else:
            assert self._stream
            self._unseeded += 1
            seed, offset = self._stream.value, mix(self._unseeded)
        seed += [offset, 0]
        for depth, counter in enumerate(self._passes):
            seed += tf.cast(counter, tf.int64) * [mix("pass", depth) >> 24, 0]
        return seed

    def _read(self, variable: tf.Variable) -> _Seed:
        value = variable.read_value()
        self._on_host[id(value)] = value
        return _Seed(variable, value)

    def _write(self, seed: _Seed, *, moves_on: bool) -> None:
        with tf.device(HOST):
            step = [0, 1, *[0] * (seed.variable.shape[0] - 2)]
            value = seed.value + step if moves_on else seed.value
        seed.variable.assign(value, read_value=False)


def _stateless(op: tf.Operation, inputs: list[tf.Tensor], seed: tf.Tensor) -> tf.Tensor:
    first, dtype = inputs[0], op.outputs[0].dtype
    if op.type == "RandomShuffle":
        return tf.random.experimental.stateless_shuffle(first, seed)
    if op.type == "Multinomial":
        return tf.random.stateless_categorical(first, inputs[1], seed, dtype)
    if op.type in random.WITH_PARAMETERS.split():
        shape = tf.concat([first, tf.shape(inputs[1], first.dtype)], 0)
        is_gamma = op.type == "RandomGamma"
        draw = tf.random.stateless_gamma if is_gamma else tf.random.stateless_poisson
        return draw(shape, seed, inputs[1], dtype=dtype)
    with tf.device(HOST):
        key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    given = {"shape": first, "key": key, "counter": counter}
    given |= {"minval": inputs[1], "maxval": inputs[2]} if inputs[1:] else {"dtype": dtype}
    kind = next(name for name in reversed(_STATEFUL) if _STATEFUL[name] == op.type)
    return getattr(tf.raw_ops, kind)(**given, alg=tf.random.Algorithm.PHILOX.value)
