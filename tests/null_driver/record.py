"""What the driver has been asked to do."""

import collections
import contextlib
import ctypes
from pathlib import Path
from typing import NamedTuple

import numpy as np

# In the order of driver.h.
KINDS = (
    *("kernels", "blas", "dnn", "graphs", "collectives", "collective_bytes"),
    *("to_gpu", "to_gpu_bytes", "to_host", "on_gpu", "memsets", "waits"),
)


def counts(gpus):
    """For each kind of call, how many this process has made on each of its first `gpus`."""
    table = (ctypes.c_long * len(KINDS) * gpus).in_dll(ctypes.CDLL("libcuda.so.1"), "null_counts")
    found = dict(zip(KINDS, np.array(table).T, strict=True))
    return found | {"launches": sum(found[kind] for kind in KINDS[:4])}


@contextlib.contextmanager
def counting(gpus):
    """Yield a dictionary that gets the `counts` of the block."""
    before, during = counts(gpus), {}
    yield during
    during.update({kind: total - before[kind] for kind, total in counts(gpus).items()})


class Collective(NamedTuple):
    operation: str
    elements: int
    dtype: str
    launches: int  # on the rank's GPU, before this


def take_collectives(folder):
    """Rank 0's collectives since the last call. Another rank's must be the same."""
    communicators = collections.defaultdict(dict)
    for file in sorted(Path(folder).glob("*.rank")):
        name, rank, size, _ = file.name.split(".")
        lines = map(str.split, file.read_text().splitlines())
        communicators[name, int(size)][int(rank)] = [
            Collective(operation, int(elements), dtype, int(launches))
            for operation, elements, dtype, launches in lines
        ]
        file.write_text("")
    for (_, size), ranks in communicators.items():
        assert sorted(ranks) == list(range(size)), f"of {size} ranks, only {sorted(ranks)} joined"
        for rank, calls in ranks.items():
            own, first = ([call[:3] for call in each] for each in (calls, ranks[0]))
            assert own == first, f"rank {rank} called {own}, but rank 0 called {first}"
    return [call for ranks in communicators.values() for call in ranks[0]]
