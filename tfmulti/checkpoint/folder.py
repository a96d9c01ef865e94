"""A backup folder, which holds one backup for each `fit` that has written one.

A backup lies where Keras puts it, or in a subfolder `fit-2`, `fit-3` and so on if another fit's is
there already. Only the chief comes here.
"""

import dataclasses
import functools
import itertools
import os
import re
import tempfile
import weakref
from collections.abc import Sequence

import keras

from tfmulti.checkpoint import fits, saving, state
from tfmulti.checkpoint.fits import Fit
from tfmulti.checkpoint.state import Origin, refusal
from tfmulti.compat.saving import files
from tfmulti.log import logger

WEIGHTS, METADATA = "latest.weights.h5", "training_metadata.json"


@dataclasses.dataclass
class FolderClaim:
    """A fit's place in the folder."""

    folder: "Folder"
    origin: Origin
    trainer: "weakref.ref[object]"  # its optimizer, or else its model
    place: str | None = None  # the folder or a subfolder, once it has a backup

    def path(self, name: str) -> str:
        """Where this fit's file goes."""
        self.place = self.place or self.folder.free_place()
        return str(files.join(self.place, name))

    def delete(self) -> None:
        """Delete this fit's backup, and as Keras does the folder, if no other fit's is in it."""
        if self.place:
            # The weights go last of their kind, since the older copy could not stand in for them.
            for name in (f"{WEIGHTS}.bkp", f"{METADATA}.bkp", WEIGHTS, METADATA):
                if files.exists(self.path(name)):
                    files.remove(self.path(name))
            if self.place != self.folder.path and files.exists(self.place):
                files.rmtree(self.place)
        self.place = None
        if files.exists(self.folder.path) and not self.folder.places():
            files.rmtree(self.folder.path)


class Folder:
    """What this process has done with a folder since its script last began."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._finished: list[Fit] = []
        self._left: set[str] = set()  # the places of their backups
        self._open: FolderClaim | None = None  # of the last fit, unless it has finished

    def claim(self, model: keras.Model, fit: Fit) -> FolderClaim:
        """Begin a fit. The claim has a `place` if there is a backup to resume."""
        trainer = getattr(model, "optimizer", None) or model
        if self._open:
            fit = self._after_interruption(self._open, fit, trainer)
        layers = fits.layers(model)
        if self._open and fit is self._open.origin.fit:
            layers = list(self._open.origin.layers)
        found = {place: _origin(place) for place in self.places() if place not in self._left}
        if any(
            not origin or len(origin.earlier) < len(self._finished) for origin in found.values()
        ):
            self._start_again()  # no fit so far has taken it, so those were of another run
        place = self._own(found, fit, layers)
        if place and (writer := found[place]):
            self._finished = list(writer.earlier)
            _warn_of_settings(fit, writer.fit)
        origin = Origin(fit, list(self._finished), layers)
        self._open = FolderClaim(self, origin, weakref.ref(trainer), place)
        return self._open

    def finish(self, claim: FolderClaim) -> None:
        if claim is self._open:
            self._open = None
            self._finished.append(claim.origin.fit)
            self._left.update([claim.place] if claim.place else [])

    def places(self) -> list[str]:
        """Those that hold a backup."""
        names = files.listdir(self.path) if files.exists(self.path) else []
        inner = sorted(name for name in names if re.fullmatch(r"fit-\d+/?", name))
        places = [self.path, *(files.join(self.path, name.rstrip("/")) for name in inner)]
        return [place for place in places if files.exists(files.join(place, WEIGHTS))]

    def free_place(self) -> str:
        taken = self.places()
        inner = (files.join(self.path, f"fit-{number}") for number in itertools.count(2))
        place = next(path for path in itertools.chain([self.path], inner) if path not in taken)
        self._left.discard(place)
        return place

    def _after_interruption(self, stopped: FolderClaim, fit: Fit, trainer: object) -> Fit:
        """The script tries that fit again, goes on to its next, or runs from its start."""

        def call(fit: Fit) -> object:
            return fit.data, fit.initial_epoch, fit.length

        before = stopped.origin.fit
        if fit == before:
            return fit
        is_first = bool(self._finished) and call(before) != call(fit) == call(self._finished[0])
        if stopped.trainer() is not trainer or is_first:
            self._start_again()
        elif (fit.data, fit.initial_epoch) == (before.data, before.initial_epoch):
            return before  # training has changed the model since
        else:
            self.finish(stopped)
        return fit

    def _start_again(self) -> None:
        self._finished, self._left = [], set()

    def _own(self, found: dict[str, Origin | None], fit: Fit, layers: Sequence[str]) -> str | None:
        known = {place: origin for place, origin in found.items() if origin}
        answers = {
            place: fits.owns(fit, self._finished, [*origin.earlier, origin.fit])
            for place, origin in known.items()
        }
        # A backup that does not name its fit is the next one's, which checks it as it loads.
        if own := [place for place in known if answers[place]] + [*found.keys() - known.keys()]:
            return own[0]
        if known and all(answer is None for answer in answers.values()):
            place, origin = min(known.items(), key=lambda pair: len(pair[1].earlier))
            cause = fits.difference(fit, layers, origin.fit, origin.layers)
            raise refusal(files.join(place, WEIGHTS), cause)
        for place, origin in known.items():
            logger.info(
                "The backup in %s is of the script's fit number %d, and is kept for it.",
                place,
                len(origin.earlier) + 1,
            )
        return None


def at(path: object) -> Folder:
    """The folder with this path, however it is spelled."""
    text = os.fspath(path)  # type: ignore[call-overload]
    return _at(text.rstrip("/") if files.is_remote_path(text) else os.path.realpath(text))


_at = functools.cache(Folder)


def readable(path: str, scratch: str) -> str:
    """The path, or that of a copy in `scratch` if it names a bucket."""
    if not files.is_remote_path(path):
        return path
    files.copy(path, local := os.path.join(scratch, WEIGHTS))
    return local


def _origin(place: str) -> Origin | None:
    """As in Keras, the older copy of a `double_checkpoint` takes a damaged backup's place."""
    path = files.join(place, WEIGHTS)
    with tempfile.TemporaryDirectory(prefix="tfmulti-") as scratch:
        try:
            return state.origin(readable(path, scratch), path)
        except state.DamagedError:
            if not files.exists(f"{path}.bkp"):
                raise
        origin = state.origin(readable(f"{path}.bkp", scratch), f"{path}.bkp")
    logger.warning("%s is damaged, so the backup before it takes its place.", path)
    for target in (files.join(place, METADATA), path):
        if files.exists(f"{target}.bkp"):
            with saving.atomic(target) as staged:
                files.copy(f"{target}.bkp", staged)
    return origin


def _warn_of_settings(fit: Fit, writer: Fit) -> None:
    for name, value in fit.settings.items():
        if (before := writer.settings.get(name, value)) != value:
            counts = "The backup's" if name.startswith("learning_rate") else "The new value"
            logger.warning("The %s was %s and is now %s. %s counts.", name, before, value, counts)
