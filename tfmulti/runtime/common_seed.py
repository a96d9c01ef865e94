"""Give the workers of one `tfmulti launch` the same random numbers and hashes from their start.

A scope shares the chief's random state too, but scripts often split their data before it opens.
"""

import random
import secrets
import sys
from collections.abc import Mapping

from tfmulti.runtime.launched import ImportWatcher

VARIABLE = "TFMULTI_LAUNCH_SEED"


def environment(usual: Mapping[str, str]) -> dict[str, str]:
    """The variables for all workers. A hash seed that the user chose stays."""
    hash_seed = usual.get("PYTHONHASHSEED", "")
    if hash_seed in ("", "random"):
        hash_seed = str(1 + secrets.randbits(31))
    return {**usual, "PYTHONHASHSEED": hash_seed, VARIABLE: str(secrets.randbits(32))}


def begin(seed: int) -> None:
    """Seed Python's generator, and NumPy's once the script imports it."""

    def seed_numpy() -> None:
        sys.modules["numpy.random"].seed(seed)

    random.seed(seed)
    if "numpy.random" in sys.modules:
        seed_numpy()
    else:  # the script may yet set variables that NumPy reads on import
        sys.meta_path.insert(0, ImportWatcher(["numpy.random"], lambda: None, seed_numpy))
