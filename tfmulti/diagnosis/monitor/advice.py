"""What to change for each cause of a slow run, given how the run is set up."""

import dataclasses
from collections.abc import Callable
from typing import Literal

from tfmulti.data import advice as data_advice

Source = Literal["tf.data", "arrays", "PyDataset", "DataLoader", "generator"]

VALIDATION = (
    "Validate less often with validation_freq, on less data with validation_steps, or with a "
    "larger validation_batch_size."
)
CHECKPOINTS = "Save less often with save_freq or save_best_only=True, or to a faster disk."
OWN_CODE = (
    "More devices will not help with that. It includes making batches anywhere but in tf.data, "
    "and any evaluation or saving that is no tfmulti.step."
)
EPOCHS = (
    "That is restarting the input, a PyDataset's on_epoch_end, and reading the metrics. Speed "
    "those up, or make epochs longer with .repeat() and steps_per_epoch."
)


@dataclasses.dataclass(frozen=True)
class Setup:
    """The facts that decide which remedies apply."""

    source: Source = "tf.data"
    workers: int = 0  # of a PyDataset or DataLoader
    has_processes: bool = False  # a PyDataset's workers are processes
    on_gpus: bool = True
    is_half: bool = False
    is_eager: bool = False
    is_grouped: bool = False  # steps_per_execution is above 1
    shard: str = "none"
    is_loop: bool = False  # a hand-written one
    for_dataset: Callable[[], str] = lambda: data_advice.FOR_ANY  # the remedies of tf.data's


def for_input(setup: Setup) -> str:
    remedy = {
        "tf.data": setup.for_dataset() if setup.source == "tf.data" else "",
        "arrays": "Pass NumPy arrays that are in memory, in the dtype that the model takes.",
        "PyDataset": _for_py_dataset(setup),
        "DataLoader": f"Raise the DataLoader's num_workers from {setup.workers}.",
        "generator": (
            "A generator makes one batch at a time. Turn it into a keras.utils.PyDataset with "
            "workers=4 or more, or read the data with tfmulti.dataset."
        ),
    }[setup.source]
    return f"More devices will not help with that. {remedy}"


def _for_py_dataset(setup: Setup) -> str:
    more = f"Raise the PyDataset's workers= from {setup.workers}"
    if setup.workers <= 1:
        more = "Pass workers=4 or more to the PyDataset's constructor"
    if setup.has_processes:
        return f"{more}, or do less in __getitem__."
    return f"{more}, and add use_multiprocessing=True if __getitem__ computes in Python."


def for_compute(setup: Setup, *, is_split: bool) -> str:
    if not setup.on_gpus:
        return "This run is on the CPU, so use a GPU. If there is one, type `tfmulti doctor`."
    more = "Raise micro_batches" if is_split else "Use more GPUs"
    half = "" if setup.is_half else ', or mixed precision with tfmulti.scope(dtype="fp16")'
    return f"{more}{half}. `tfmulti bench` measures what more GPUs give."


def for_communication(setup: Setup, batch_size: int) -> str:
    larger = _larger(batch_size)
    if setup.shard == "weights":
        return (
            f"Sharded weights travel in every step, and so do their gradients. {larger} Or pass "
            'shard="optimizer" if the weights fit on one device.'
        )
    return f"The gradients are large for so few examples. {larger} Or use fewer devices."


def for_fixed_cost(setup: Setup, batch_size: int, devices: int) -> str:
    if setup.is_eager:
        return "The step runs eagerly. Leave run_eagerly and tf.config.run_functions_eagerly off."
    other = " Or use fewer devices." if devices > 1 else ""
    if devices == 1 and not (setup.is_grouped or setup.is_loop):
        other = " Or raise steps_per_execution."
    return f"The batches are too small. {_larger(batch_size)}{other}"


def for_callback(name: str | None) -> str:
    owner, _, hook = (name or "").partition(".")
    remedy = "Have it do less, or run it every few epochs."
    if owner == "ProgbarLogger":
        remedy = "Pass verbose=2, for one line an epoch."
    elif "batch" in hook:
        remedy = "Have it run once an epoch, or every few hundred steps."
    elif hook.startswith("on_train"):
        remedy = "It runs once, so it matters less in a longer run."
    return f"The slowest is {name}. {remedy}" if name else remedy


def _larger(batch_size: int) -> str:
    return (
        f"Raise the batch size from {batch_size}: tfmulti.find_batch_size gives the limit, and "
        "tfmulti.scaled_learning_rate the rate to go with it."
    )
