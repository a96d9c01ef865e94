"""The files of a `tf.train.Checkpoint`, which are named after its path and may lie in a bucket."""

import os
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from tfmulti import digests
from tfmulti.multiworker import peers

_files = tf.io.gfile


def digest(path: str) -> str | None:
    """Of the index, which has a checksum of every tensor. None if there is no such checkpoint."""
    try:
        with _files.GFile(f"{path}.index", "rb") as index:
            return digests.of_bytes([index.read()])
    except tf.errors.OpError:
        return None


def describe(path: str | None) -> dict[str, Any]:
    """What another worker needs to recognize or fetch this checkpoint."""
    if not path or not (found := digest(path)):
        return {"path": path, "digest": None}
    folder, name = os.path.split(path)
    data = [file for file in _files.listdir(folder or ".") if file.startswith(f"{name}.data-")]
    endings = [".index", *(file.removeprefix(name) for file in data)]
    return {"path": path, "digest": found, "endings": endings}


def find(chiefs: Mapping[str, Any], given: str | None) -> str | None:
    """The chief's path or the `given` one, if this worker sees the chief's checkpoint there."""
    for path in filter(None, (chiefs["path"], given)):
        is_complete = all(_files.exists(path + ending) for ending in chiefs["endings"])
        if is_complete and digest(path) == chiefs["digest"]:
            return str(path)
    return None


def fetch(chiefs: Mapping[str, Any], folder: str) -> str:
    """Copy the chief's checkpoint into `folder`, and return the copy's path."""
    path = os.path.join(folder, os.path.basename(chiefs["path"]))
    for ending in chiefs["endings"]:
        with open(path + ending, "wb") as copy:
            peers.notes().fetch(chiefs["path"] + ending, copy)
    return path


def own_path(chiefs_path: str, chiefs_digest: str) -> str:
    """Of this worker's own checkpoint. The digest keeps a later save from being taken for it."""
    return f"{chiefs_path}{_own_mark()}{chiefs_digest}"


def remove_outdated(own: str, kept: Collection[str]) -> None:
    """Delete this worker's checkpoints beside `own` whose chief's is gone or was written again."""
    folder, newest = os.path.split(own)
    for name in _files.listdir(folder or "."):
        chiefs, is_own, _ = name.partition(_own_mark())
        if not is_own or name.startswith(newest):
            continue
        path = os.path.join(folder, chiefs)
        is_swept = kept and path not in kept and _is_alike(path, own) and not digest(path)
        if is_swept or own.startswith(path + _own_mark()):
            _files.remove(os.path.join(folder, name))


def _is_alike(path: str, own: str) -> bool:
    """Whether one manager has numbered both, since several may share a folder."""
    return path.rpartition("-")[0] == own.partition(_own_mark())[0].rpartition("-")[0]


def _own_mark() -> str:
    others = peers.program()
    return f".worker-{others.worker}-of-{others.count}-"
