"""Take a dataset's last maps off it, for the step to run."""

import tensorflow as tf

from tfmulti.data import advice
from tfmulti.data.maps import device_maps, draws, offload
from tfmulti.data.maps.device_maps import DeviceMaps
from tfmulti.data.maps.offload import Choice, Memory
from tfmulti.devices.group import HOST, Group
from tfmulti.log import logger
from tfmulti.multiworker import peers

_MOST_PIPELINES = 8  # with different maps for one step, which is compiled again for each


def split(
    group: Group, dataset: tf.data.Dataset, memory: Memory, *, eager: bool = False
) -> tuple[tf.data.Dataset, DeviceMaps | None]:
    """What the host reads, and the maps that the user or the `offload` setting has moved.

    `memory` belongs to the model or step that will run them. An `eager` one gains nothing.
    """
    with tf.device(HOST):
        if offload.is_on(group) and not (eager or tf.config.functions_run_eagerly()):
            dataset = _chosen(group, dataset, memory).applied(dataset)
        source, maps = device_maps.detach(dataset)
    return source, maps and memory.maps.setdefault(maps.key, maps)


def remedies(group: Group | None, data: object) -> str:
    """For a `fit` that waits for this dataset."""
    if isinstance(data, tf.data.Dataset):
        try:
            with tf.device(HOST):
                return advice.remedies(data, offloads=bool(group and offload.is_on(group)))
        except Exception:  # advice must not end a run, whatever the pipeline is made of
            logger.debug("The pipeline cannot be read.", exc_info=True)
    return advice.FOR_ANY


def _chosen(group: Group, dataset: tf.data.Dataset, memory: Memory) -> Choice:
    choice = offload.by_default(dataset, memory)
    key = tuple(move.program.key for move in choice.moves)
    if len(memory.maps) >= _MOST_PIPELINES and key not in memory.maps:
        reason = "every dataset has other maps, and the step would be compiled again for each"
        choice = choice.without(len(choice.moves), reason)
    if group.workers > 1:
        choice = _alike_on_workers(choice)
    is_news = (choice.moves or any(map(offload.is_users, choice.stayed()))) and not group.worker
    if is_news and (report := choice.report()) not in memory.reports:
        memory.reports.add(report)
        logger.info("%s Turn this off with offload=False or TFMULTI_OFFLOAD=false.", report)
    return choice


def _alike_on_workers(choice: Choice) -> Choice:
    """All workers run one step, so a map that may be each worker's own stays with its data."""
    programs = [move.program for move in choice.moves]
    reading = [n for n, p in enumerate(programs, 1) if len(p.variables) > len(draws.generators(p))]
    choice = choice.without(max(reading, default=0), "it reads a variable of each worker's own")
    own = [move.program.digest for move in choice.moves]
    if peers.program().agree("a dataset's maps", own):
        return choice
    return choice.without(len(choice.moves), "the workers' maps differ")
