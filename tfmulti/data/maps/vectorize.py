"""Turn a program for one example into a program for a batch."""

import contextlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tfmulti.compat import datasets
from tfmulti.compat.graph import graphs, reading
from tfmulti.data.maps import draws, kernels, op_kinds
from tfmulti.data.maps.programs import MapProgram, Replay
from tfmulti.partition import mixing
from tfmulti.partition.effects import changes_state
from tfmulti.partition.rules.elementwise import ELEMENTWISE

# Ops that cannot fail on an example for which their branch was not meant. Integer division can.
_FALLIBLE = ("CheckNumerics", "Div", "FloorDiv", "FloorMod", "Mod", "Pow", "Truncate")
_ON_ANY_VALUES = """
    AdjustContrastv2 AdjustHue AdjustSaturation BiasAdd Const DivNoNan EnsureShape HSVToRGB
    Identity NoOp Pack RGBToHSV Shape Unpack
"""
_HARMLESS = {
    *(name for name in ELEMENTWISE.split() if not name.startswith(_FALLIBLE)),
    *_ON_ANY_VALUES.split(),
}
# Nor can these, if the numbers that they take as shapes, axes and bounds are constants.
_WITH_CONSTANTS = """
    BroadcastTo ConcatV2 ExpandDims Fill ImageProjectiveTransformV3 MatMul Max Mean Min
    RandomStandardNormal RandomUniform RandomUniformInt Reshape ReverseV2 Squeeze StridedSlice Sum
    Tile Transpose
"""


class _ForExamples(Replay):
    """Rewrites what `tf.vectorized_map` would do slowly."""

    def emit(self, op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        if op.type in reading.IFS and _only_guards_check(op):
            return self.run(reading.branches(op)[1], inputs[1:])
        if op.type not in reading.IFS | reading.CASES or not _can_select(op):
            return super().emit(op, inputs)
        # A random flip is a `cond`. Sorting the examples by branch would need all of them.
        *arms, results = (self.run(arm, inputs[1:]) for arm in reading.branches(op))
        for number, arm in enumerate(arms):
            is_taken = inputs[0] if op.type in reading.IFS else tf.equal(inputs[0], number)
            results = [tf.where(is_taken, *pair) for pair in zip(arm, results, strict=True)]
        return results


def _only_guards_check(op: tf.Operation) -> bool:
    """Whether it is the `cond` in which `tf.debugging` puts an assertion of the same condition."""
    passing, failing = reading.branches(op)
    ops = [*reading.needed(passing), *reading.needed(failing)]
    acting = [inner for inner in ops if inner.type not in ("Const", "Identity", "NoOp")]
    if len(acting) != 1 or acting[0].type != "Assert" or acting[0].graph is not failing:
        return False
    given = {inner.name: outer for inner, outer in zip(failing.inputs, op.inputs[1:], strict=True)}
    asserted = given.get(reading.origin(acting[0].inputs[0]).name)
    tested = reading.origin(op.inputs[0])
    return asserted is not None and reading.origin(asserted) is tested and len(op.outputs) == 1


def _can_select(op: tf.Operation) -> bool:
    return (
        (op.type in reading.CASES or op.inputs[0].dtype == tf.bool)
        and all(out.shape.is_fully_defined() and out.dtype != tf.variant for out in op.outputs)
        and all(
            _is_harmless(inner) for arm in reading.branches(op) for inner in reading.needed(arm)
        )
    )


def _is_harmless(op: tf.Operation) -> bool:
    if op.type in reading.IFS | reading.CASES:
        return _can_select(op)
    numbers = (operand for operand in op.inputs if operand.dtype in (tf.int32, tf.int64))
    return op.type in _HARMLESS or (
        op.type in _WITH_CONSTANTS.split() and all(map(_is_constant, numbers))
    )


def _is_constant(tensor: tf.Tensor) -> bool:
    op = tensor.op
    if op.type == "Shape":
        return bool(op.inputs[0].shape.is_fully_defined())
    is_computed = bool(op.inputs) and not op.op_def.is_stateful
    return op.type == "Const" or (is_computed and all(map(_is_constant, op.inputs)))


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
    margins = None if varies[1] else tf.get_static_value(inputs[1])
    if margins is None:
        return None
    return tf.pad(inputs[0], [[0, 0], *margins.tolist()], op.get_attr("mode").decode())


def _reverse(op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]) -> tf.Tensor | None:
    """With constant axes, so that the devices can tell that the batch's is not among them."""
    axes = None if varies[1] else tf.get_static_value(inputs[1])
    return None if axes is None else tf.reverse(inputs[0], np.where(axes < 0, axes, axes + 1))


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


def _crop_and_resize(
    op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]
) -> tf.Tensor | None:
    """For an example that has one image, of which all its boxes must then be."""
    if op.inputs[0].shape[0] != 1 or not (varies[0] and op.inputs[1].shape[0]) or varies[3]:
        return None
    images, examples, each = _joined(inputs[0]), tf.shape(inputs[0])[0], op.inputs[1].shape[0]
    boxes = tf.reshape(tf.broadcast_to(inputs[1], [examples, each, 4]), [-1, 4])
    numbers = tf.reshape(tf.broadcast_to(tf.range(examples)[:, None], [examples, each]), [-1])
    (result,) = Replay().emit(op, [images, boxes, numbers, inputs[3]])
    return tf.reshape(result, tf.concat([[examples, each], tf.shape(result)[1:]], 0))


_RULES: dict[str, graphs.Rule] = {
    **dict.fromkeys(op_kinds.RESIZES, _over_images),
    **dict.fromkeys(("DepthwiseConv2dNative", "ImageProjectiveTransformV3"), _over_images),
    **dict.fromkeys(("Bitcast", "HSVToRGB", "RGBToHSV"), _over_pixels),
    **dict.fromkeys(("AdjustContrastv2", "AdjustHue", "AdjustSaturation"), _adjust),
    "CropAndResize": _crop_and_resize,
    "MirrorPad": _mirror_pad,
    "ReverseV2": _reverse,
    "Slice": _crop,
}


def effects(program: MapProgram) -> list[str]:
    """The ops by which a program can change something outside itself."""
    types = {op.type for op in reading.operations(program.function.graph)}
    return sorted(filter(changes_state, types))


def looped(program: MapProgram, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Run a program on each example of `tensors` in turn."""
    takes, gives = program.arguments, datasets.tensor_specs(program.gives)

    @tf.autograph.experimental.do_not_convert
    def one(example: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return _cast(program.play(Replay(), _cast(example, takes)), _wide(gives))

    results = tf.map_fn(
        one,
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


def vectorized(program: MapProgram) -> tuple[MapProgram, list[str]]:
    """The program for a batch of any size, and the ops for whose sake it loops over the examples.

    The devices can divide it either way.
    """
    program = draws.for_each_example(program)
    changes = {
        "takes": datasets.batch_spec(program.takes),
        "gives": datasets.batch_spec(program.gives),
        "per_example": True,
    }
    loops = effects(program)

    def on_loop(op: tf.Operation) -> None:
        loops.append(op.type)
        raise NotImplementedError

    def at_once(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        def pick(op: tf.Operation, inputs: list[tf.Tensor], varies: list[bool]) -> tf.Tensor | None:
            # Picking every example of an argument needs no copy.
            return inputs[0] if any(inputs[0] is tensor for tensor in tensors) else None

        @tf.autograph.experimental.do_not_convert
        def one(example: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            return program.play(_ForExamples(), example)

        with graphs.vectorizing({**_RULES, "GatherV2": pick}, on_loop):
            return list(tf.vectorized_map(one, list(tensors)))

    if not loops:
        with contextlib.suppress(ValueError, TypeError, AssertionError, NotImplementedError):
            made = program.retraced(at_once, **changes)
            if set(mixing.examine(made.function)) == {mixing.Verdict.PER_EXAMPLE}:
                return made, []
    made = program.retraced(lambda tensors: looped(program, tensors), **changes)
    return made, loops or ["its branches, loops or indexing"]
