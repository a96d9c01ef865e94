"""A worker that cannot see the chief's file keeps a copy of what it saved, to load it again.

The workers may share no disk, or may each have named a folder after its own clock.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import keras

from tfmulti.aliases import Original, T
from tfmulti.multiworker import agreement


class _LocalCopy(NamedTuple):
    path: Path  # where the script asked to save
    folder: "tempfile.TemporaryDirectory[str]"


class _LocalCopies:
    """The script's last save and each `ModelCheckpoint`'s, in folders that go when Python ends."""

    def __init__(self) -> None:
        self._copies: dict[str | None, _LocalCopy] = {}  # by the checkpoint's pattern of names
        self._pattern: str | None = None
        self._shared: set[str | None] = set()

    def is_shared(self, pattern: str) -> bool:
        """Whether this worker has seen a file that the chief's checkpoint wrote under it."""
        return pattern in self._shared

    @contextlib.contextmanager
    def of_checkpoint(self, pattern: str) -> Iterator[None]:
        """Around a save of the `ModelCheckpoint` that has this `filepath`."""
        self._pattern = pattern
        try:
            yield
        finally:
            self._pattern = None

    def keep(self, path: str, write: Callable[[str], object]) -> None:
        """Call this after the chief has saved to `path`."""
        for pattern, copy in list(self._copies.items()):
            if pattern == self._pattern or copy.path == Path(path).absolute():
                self._copies.pop(pattern).folder.cleanup()
        if "://" in path or os.path.exists(path):
            self._shared.add(self._pattern)
            return
        with contextlib.suppress(OSError):  # the chief has the file, so training can go on
            folder = tempfile.TemporaryDirectory(prefix="tfmulti-")
            write(os.path.join(folder.name, os.path.basename(path)))
            self._copies[self._pattern] = _LocalCopy(Path(path).absolute(), folder)

    def in_place_of(self, path: object) -> object:
        """A copy's path if `path` names a missing file that it stands for, or else `path`."""
        if isinstance(path, str | os.PathLike) and not os.path.exists(path):
            for copy in self._copies.values():
                if copy.path == Path(path).absolute():
                    return os.path.join(copy.folder.name, os.path.basename(path))
        return path


_copies = _LocalCopies()
keep, of_checkpoint, is_shared = _copies.keep, _copies.of_checkpoint, _copies.is_shared


def load_model(original: Original[T], filepath: object, *args: object, **kwargs: object) -> T:
    return original(_copies.in_place_of(filepath), *args, **kwargs)


def load_weights(
    original: Original[T], model: keras.Model, filepath: object, *args: object, **kwargs: object
) -> T:
    return agreement.forget(original, model, _copies.in_place_of(filepath), *args, **kwargs)
