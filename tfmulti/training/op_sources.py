"""Where in the user's program an op of the traced step comes from."""

import itertools
import os
import re
import traceback

import keras
import tensorflow as tf

from tfmulti.compat.graph.origins import KERAS, OURS, TENSORFLOW
from tfmulti.partition.traced import Function, Op

_LAYERS = "tfmulti_layers"  # the graph's collection of their names


def record_layer(layer: keras.Layer) -> None:
    """Remember a layer of the step, since TensorFlow's functions open name scopes too."""
    if not tf.executing_eagerly():
        tf.compat.v1.add_to_collection(_LAYERS, layer.name)


def layer_of(op: Op | None) -> str:
    """The innermost layer or compiled loss that the op's name shows. Empty if there is none."""
    if op is None or op.source is None:
        return ""
    names, scopes = set(op.source.graph.get_collection(_LAYERS)), op.name.split("/")[:-1]
    for outer, scope in reversed(list(itertools.pairwise(["", *scopes]))):
        if scope in names or outer == "compile_loss":
            return scope
        if (unnumbered := re.sub(r"_\d+$", "", scope)) in names:  # TensorFlow counts repeats
            return unnumbered
    return ""


def _frames(op: Op | None) -> list[traceback.FrameSummary]:
    """The calls in the step that made the op, less TensorFlow's and our own."""
    frames = list(op.source.traceback or ()) if op and op.source else []
    last = max(
        (i for i, f in enumerate(frames) if f.name == "traced" and OURS in f.filename), default=-1
    )
    inside = (f for f in frames[last + 1 :] if not f.filename.startswith((TENSORFLOW, OURS)))
    return [traceback.FrameSummary(f.filename, f.lineno, f.name) for f in inside]


def line_of(op: Op | None) -> str:
    """The user's line that made the op, or Keras's if the user wrote none of the step."""
    inside = _frames(op)
    own = [frame for frame in inside if not frame.filename.startswith(KERAS)]
    layers = [f for f in inside if not re.search(r"[/\\](backend|ops|utils)[/\\]", f.filename)]
    frame = next((frames[-1] for frames in (own, layers, inside) if frames), None)
    return f"{frame.filename.replace(KERAS, 'keras' + os.sep)}:{frame.lineno}" if frame else ""


def describe(op: Op | None) -> str:
    """Such as "Cumsum in ranker (train.py:12)"."""
    words = [op.type if op else "a result"]
    if layer := layer_of(op):
        words.append(f"in {layer}")
    if line := line_of(op):
        words.append(f"({line})")
    return " ".join(words)


def with_origin(error: BaseException, step: Function) -> tf.errors.OpError | None:
    """An op's error from the partitioned step, with the lines that made the op, if it names one."""
    if not isinstance(error, tf.errors.OpError):
        return None
    ops = {op.name: op for op in step.walk()}
    for node in re.findall(r"\{\{node ([^}]+)\}\}", error.message):
        # The emitted name follows the device's, and may have a number or an optimizer's suffix.
        name = re.sub(r"\.\d+$", "", re.split(r"replica_\d+/", node)[-1])
        while name and name not in ops:
            name = name.rpartition("/")[0]
        if frames := _frames(ops.get(name)):
            lines = "".join(traceback.format_list(frames))
            message = f"{describe(ops[name])} failed. It was made at:\n{lines}\n{error.message}"
            located = type(error)(error.node_def, error.op, message)
            return located.with_traceback(error.__traceback__)
    return None
