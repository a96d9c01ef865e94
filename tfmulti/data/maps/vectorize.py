"""Turn a program for one example into a program for a batch."""

from collections.abc import Sequence

import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.compat.graph import graphs
from tfmulti.data.maps import draws, kernels, op_kinds, programs
from tfmulti.data.maps.programs import Program, Replay
from tfmulti.partition.effects import changes_state
from tfmulti.partition.rules import random
from tfmulti.partition.rules.elementwise import ELEMENTWISE

_DRAW = "draw_for_each_example"
# The forms of the stateless random ops that take the seed itself, and not a key made from it.
_SEEDED = {
    name: name.removesuffix("V2")
    for name in random.STATELESS
    if name.endswith("V2") and name.removesuffix("V2") in random.STATELESS
}
# Ops that cannot fail on an example for which their branch was not meant. Integer division can.
_FALLIBLE = ("CheckNumerics", "Div", "FloorDiv", "FloorMod", "Mod", "Pow", "Truncate")
_HARMLESS = {
    *(name for name in ELEMENTWISE.split() if not name.startswith(_FALLIBLE)),
    *("BiasAdd", "Const", "DivNoNan", "NoOp", "RandomUniform", "ReverseV2", "Transpose"),
}


class _ForExamples(Replay):
    """Rewrites what `tf.vectorized_map` would do slowly."""

    def emit(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        if op.type in programs.IFS and _can_select(op):
            # A random flip is a `cond`. Sorting the examples by branch would wait for the host.
            yes, no = (self.run(arm, inputs[1:]) for arm in programs.branches(op))
            return [tf.where(inputs[0], *pair) for pair in zip(yes, no, strict=True)]
        if op.type in _SEEDED and tf.is_symbolic_tensor(inputs[1]) and draws.is_fresh(inputs[1]):
            seed = _seed_of(inputs[1], inputs[2])
            return [_draw(_SEEDED[op.type], op, inputs[0], seed, inputs[4:], _DRAW)]
        return super().emit(op, inputs)


def _seed_of(key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    if key.op.type == "StatelessRandomGetKeyCounter":
        return tf.cast(key.op.inputs[0], tf.int64)
    return tf.concat([tf.bitcast(part, tf.int64)[:1] for part in (key, counter)], 0)


def _can_select(op: tf.Operation) -> bool:
    return (
        op.inputs[0].dtype == tf.bool
        and all(out.shape.is_fully_defined() and out.dtype != tf.variant for out in op.outputs)
        and all(
            inner.type in _HARMLESS
            for arm in programs.branches(op)
            for inner in programs.operations(arm)
        )
    )


def _draw(
    kind: str,
    op: tf.Operation,
    shape: tf.Tensor,
    seed: tf.Tensor,
    bounds: Sequence[tf.Tensor],
    name: str,
) -> tf.Tensor:
    rest = dict(zip(("minval", "maxval"), bounds, strict=False)) or {"dtype": op.outputs[0].dtype}
    return getattr(tf.raw_ops, kind)(shape=shape, seed=seed, name=name, **rest)


def _fresh_draws(op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]) -> tf.Tensor | None:
    # Every example's seed is random, so one draw from their sum is as good as a draw from each.
    if _DRAW not in op.name or varies[0] or any(varies[2:]):
        return None
    shape, seeds, *bounds = inputs
    shape = tf.concat([tf.shape(seeds, shape.dtype)[:1], shape], 0)
    return _draw(op.type, op, shape, tf.reduce_sum(seeds, 0), bounds, "draw")


def _joined(images: tf.Tensor) -> tf.Tensor:
    """Each example's own small batch, joined into one."""
    return tf.reshape(images, tf.concat([[-1], tf.shape(images)[2:]], 0))


def _over_images(op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]) -> tf.Tensor | None:
    """An op on a batch of images runs once on the images of all examples."""
    own = 2 if op.type == "ImageProjectiveTransformV3" else 1
    if not all(varies[:own]) or any(varies[own:]):
        return None
    images = inputs[0]
    if own == 2:  # one transform may stand for all of an example's images
        inputs[1] = tf.broadcast_to(inputs[1], tf.concat([tf.shape(images)[:2], [8]], 0))
    (result,) = Replay().emit(op, [*map(_joined, inputs[:own]), *inputs[own:]])
    return tf.reshape(result, tf.concat([tf.shape(images)[:2], tf.shape(result)[1:]], 0))


def _over_pixels(op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]) -> tf.Tensor:
    return Replay().emit(op, inputs)[0]


def _mirror_pad(op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]) -> tf.Tensor | None:
    if varies[1]:
        return None
    return Replay().emit(op, [inputs[0], tf.pad(inputs[1], [[1, 0], [0, 0]])])[0]


def _adjust(op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]) -> tf.Tensor | None:
    """The colour ops take one amount for a whole batch, and here each example has its own."""
    images, amounts = inputs
    if not all(varies) or images.shape.rank is None:
        return None
    amounts = tf.reshape(tf.cast(amounts, images.dtype), [-1] + [1] * (images.shape.rank - 1))
    if op.type == "AdjustContrastv2":
        mean = tf.reduce_mean(images, [-3, -2], keepdims=True)
        return (images - mean) * amounts + mean
    if op.type == "AdjustSaturation":
        hue, saturation, value = tf.split(tf.image.rgb_to_hsv(images), 3, -1)
        saturation = tf.clip_by_value(saturation * amounts, 0, 1)
        return tf.image.hsv_to_rgb(tf.concat([hue, saturation, value], -1))
    floor = tf.reduce_min(images, -1, keepdims=True)  # HSV has no place for values below zero
    hue, saturation, value = tf.split(tf.image.rgb_to_hsv(images - floor), 3, -1)
    return tf.image.hsv_to_rgb(tf.concat([(hue + amounts) % 1, saturation, value], -1)) + floor


def _crop(op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]) -> tf.Tensor | None:
    """A slice that starts elsewhere in each example, as one gather for each axis that it cuts."""
    whole, part = op.inputs[0].shape, op.outputs[0].shape
    if varies != [True, True, False] or not (whole.is_fully_defined() and part.is_fully_defined()):
        return None
    values, starts, _ = inputs
    for axis, (before, after) in enumerate(zip(whole, part, strict=True)):
        if before != after:
            places = starts[:, axis, None] + tf.range(after, dtype=starts.dtype)
            values = tf.gather(values, places, axis=axis + 1, batch_dims=1)
    return values


_RULES: dict[str, graphs.Rule] = {
    **dict.fromkeys(_SEEDED.values(), _fresh_draws),
    **dict.fromkeys(op_kinds.RESIZES | {"ImageProjectiveTransformV3"}, _over_images),
    **dict.fromkeys(("Bitcast", "HSVToRGB", "RGBToHSV"), _over_pixels),
    **dict.fromkeys(("AdjustContrastv2", "AdjustHue", "AdjustSaturation"), _adjust),
    "MirrorPad": _mirror_pad,
    "Slice": _crop,
}


def effects(program: Program) -> list[str]:
    """The ops by which a program can change something outside itself."""
    types = {op.type for op in programs.operations(program.function.graph)}
    return sorted(filter(changes_state, types))


def looped(program: Program, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Run a program on each example of `tensors` in turn."""
    takes, gives = program.arguments, datasets.tensor_specs(program.gives)
    results = tf.map_fn(
        lambda example: _cast(program.play(Replay(), _cast(example, takes)), _wide(gives)),
        _cast(tensors, _wide(takes)),
        fn_output_signature=_wide(gives),
        parallel_iterations=1,  # or draws with one seed could reach different examples
    )
    return _cast(results, gives)


def _wide(specs: Sequence[tf.TensorSpec]) -> list[tf.TensorSpec]:
    """A GPU cannot keep small integers in a loop's lists."""
    small = kernels.SMALL
    return [tf.TensorSpec(s.shape, tf.float32) if s.dtype in small else s for s in specs]


def _cast(tensors: Sequence[tf.Tensor], specs: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    return [tf.cast(tensor, spec.dtype) for tensor, spec in zip(tensors, specs, strict=True)]


def vectorized(program: Program) -> tuple[Program, list[str]]:
    """The program for a batch of any size, and the ops that it must run for each example."""
    specs = {
        "takes": datasets.batch_spec(program.takes),
        "gives": datasets.batch_spec(program.gives),
    }
    loops = set(effects(program))

    def on_loop(op: tf.Operation) -> None:
        loops.add(op.type)
        if not all(out.shape.is_fully_defined() for out in op.outputs):
            raise ValueError("Examples may differ in shape here, so they cannot be stacked.")

    def at_once(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        def pick(op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]) -> tf.Tensor | None:
            # Picking every example of an argument needs no copy.
            return inputs[0] if any(inputs[0] is tensor for tensor in tensors) else None

        with graphs.vectorizing({**_RULES, "GatherV2": pick}, on_loop):
            return list(
                tf.vectorized_map(
                    lambda example: program.play(_ForExamples(), example), list(tensors)
                )
            )

    if not loops:
        try:
            return program.retraced(at_once, **specs), sorted(loops)
        except (ValueError, TypeError, AssertionError, NotImplementedError):
            loops = loops or {"its control flow"}
    return program.retraced(lambda tensors: looped(program, tensors), **specs), sorted(loops)
