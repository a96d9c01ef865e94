"""Where in the user's program an op of the traced step comes from."""

import os
import re

import keras
import tensorflow as tf

import tfmulti
from tfmulti.partition.traced import Op

_TENSORFLOW, _KERAS, _OURS = (
    os.path.dirname(m.__file__ or "") + os.sep for m in (tf, keras, tfmulti)
)


def layer_of(op: Op | None) -> str:
    """The innermost layer or loss that the op's name shows. Empty if there is none."""
    scopes = op.name.split("/")[:-1] if op else []
    named = [s for s in scopes if not re.match(r"gradient|.*Call|.*_grad$|cond|while|[A-Z]", s)]
    return named[-1] if named else ""


def line_of(op: Op | None) -> str:
    """The user's line that made the op, or Keras's if the user wrote none of the step."""
    frames = list(op.source.traceback or ()) if op and op.source else []
    last = max(
        (i for i, f in enumerate(frames) if f.name == "traced" and _OURS in f.filename), default=-1
    )
    inside = [f for f in frames[last + 1 :] if not f.filename.startswith((_TENSORFLOW, _OURS))]
    own = [frame for frame in inside if not frame.filename.startswith(_KERAS)]
    layers = [f for f in inside if not re.search(r"[/\\](backend|ops|utils)[/\\]", f.filename)]
    frame = next((each[-1] for each in (own, layers, inside) if each), None)
    return f"{frame.filename.replace(_KERAS, 'keras' + os.sep)}:{frame.lineno}" if frame else ""


def describe(op: Op | None) -> str:
    """Such as "Cumsum in ranker (train.py:12)"."""
    layer, line = layer_of(op), line_of(op)
    return (
        (op.type if op else "a result") + f" in {layer}" * bool(layer) + f" ({line})" * bool(line)
    )
