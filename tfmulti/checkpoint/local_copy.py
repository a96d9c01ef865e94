"""A worker that cannot see the chief's file keeps a copy of its last save, to load it again."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras

from tfmulti.aliases import Original, T


class _LocalCopy:
    """At most one copy, in a temporary folder that goes at the next save or when Python ends."""

    def __init__(self) -> None:
        self._path: Path | None = None  # where the script asked to save
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def keep(self, path: str, write: Callable[[str], object]) -> None:
        """Call this after the chief has saved to `path`."""
        self.forget()
        if "://" in path or os.path.exists(path):
            return
        with contextlib.suppress(OSError):  # the chief has the file, so training can go on
            folder = tempfile.TemporaryDirectory(prefix="tfmulti-")
            write(os.path.join(folder.name, os.path.basename(path)))
            self._path, self._folder = Path(path).absolute(), folder

    def forget(self) -> None:
        folder, self._path, self._folder = self._folder, None, None
        if folder:
            folder.cleanup()

    def in_place_of(self, path: object) -> object:
        """The copy's path if `path` names a missing file that it stands for, or else `path`."""
        if self._folder is None or not isinstance(path, str | os.PathLike):
            return path
        if os.path.exists(path) or Path(path).absolute() != self._path:
            return path
        return os.path.join(self._folder.name, os.path.basename(path))


_copy = _LocalCopy()
keep, forget = _copy.keep, _copy.forget


def load_model(original: Original[T], filepath: object, *args: object, **kwargs: object) -> T:
    return original(_copy.in_place_of(filepath), *args, **kwargs)


def load_weights(
    original: Original[T], model: keras.Model, filepath: object, *args: object, **kwargs: object
) -> T:
    return original(model, _copy.in_place_of(filepath), *args, **kwargs)
