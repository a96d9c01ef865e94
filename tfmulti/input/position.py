"""A place in the training data, as a backup stores it, and whether it still means the same."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Position:
    """Backups store the fields under these names. Format 1 has only the first two."""

    finished: int  # epochs of this `fit`
    order: Sequence[int] | None = None  # the seed of the arrays' orders
    step: int = 0  # batches of the next epoch that are done
    passes: int | None = None  # over the data, before the current one
    spares: int = 0  # iterators that Keras started and never read
    read: int = 0  # batches of the current pass, which `steps_per_epoch` carries across epochs
    salts: Sequence[int] = ()  # of each shuffled `tfmulti.dataset`
    pairs: Sequence[Sequence[Sequence[int]]] = ()  # that each has drawn in this `fit`
    earlier_pairs: int = 0  # how many the first had drawn before the current pass
    batching: Sequence[int | None] = ()  # the batch size and the number of batches, where known
    workers: int = 1
    by_worker: bool = False  # another number of workers gets other batches
    mark: str | None = None  # a fingerprint of the chief's part of the last batch
    moved: int = 0  # maps that ran in the step, and so after that fingerprint was taken

    def for_run(self, now: "Position") -> tuple["Position", str | None]:
        """This position for a run whose data is as `now` says, and a warning if it is inexact."""
        if self.passes is not None and list(self.batching) != list(now.batching):
            start = Position(self.finished, self.order, salts=self.salts)
            why = "The batch size or the length of the data has changed since the backup"
            return start, f"{why}, so its epoch starts again." if self.step else None
        if self.workers == now.workers:
            return self if self.moved == now.moved else dataclasses.replace(self, mark=None), None
        warning = (
            f"The backup is of {self.workers} workers and this run has {now.workers}, who divide "
            "this data differently. The current pass over it may repeat some examples and miss "
            "others."
        )
        inexact = self.read and (self.by_worker or now.by_worker)
        return dataclasses.replace(self, mark=None), warning if inexact else None
