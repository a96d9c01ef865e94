"""What would speed a `tf.data` pipeline up, and keep its batches as they are."""

import tensorflow as tf

from tfmulti.compat import datasets, iterators
from tfmulti.data.maps import device_maps, draws, offload
from tfmulti.partition import effects

FOR_ANY = (
    "End the dataset with .prefetch(tf.data.AUTOTUNE), and give each `map` that keeps no state and "
    "draws no random numbers num_parallel_calls=tf.data.AUTOTUNE."
)


def remedies(dataset: tf.data.Dataset, *, offloads: bool) -> str:
    """`offloads` says that its last maps move to the devices by themselves."""
    choice = offload.by_default(dataset, offload.Memory())
    on_host = device_maps.detach(choice.applied(dataset) if offloads else dataset)[0]
    links = _links(on_host)
    maps = [link for link in links if datasets.kind(link) == "map" and offload.is_users(link)]
    found = list(filter(None, map(_in_parallel, reversed(maps))))
    if choice.moves and not offloads:
        found.append(f"Move {choice.names} to the devices with tfmulti.offload(dataset).")
    kinds = list(map(datasets.kind, links))
    # After a shuffle or a random map, a cache would repeat the first epoch for ever.
    if "cache" not in kinds and (kept := next(filter(_is_same_each_epoch, maps), None)) is not None:
        where = offload.located(kept)
        found.append(f"If its results fit in memory, add .cache() right after {where}.")
    if "prefetch" not in kinds and not (links and datasets.has_note(links[-1])):
        found.append("End the dataset with .prefetch(tf.data.AUTOTUNE).")
    if not found and (stayed := [link for link in choice.stayed() if offload.is_users(link)]):
        reason = choice.reason if stayed[0] is choice.stayed()[0] else "a later map stays"
        found.append(f"{offload.located(stayed[0])} runs on the host, since {reason}.")
    return (
        " ".join(found) or "Use more CPU cores, a faster disk, or files that are quicker to read."
    )


def _links(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    """From the last transformation back to a source, a join or a dataset of tfmulti's."""
    earlier = datasets.inputs(dataset)
    goes_on = len(earlier) == 1 and not datasets.has_note(dataset)
    return [dataset, *(_links(earlier[0]) if goes_on else [])]


def _in_parallel(link: tf.data.Dataset) -> str | None:
    """Parallel calls would race for a layer's seed, and could then draw the same numbers."""
    found = {effects.of(op.type) for op in datasets.operations(link)}
    if datasets.is_parallel(link) or found & {effects.Effect.WRITE, effects.Effect.DRAW}:
        return None
    remedy = f"Give the map of {offload.located(link)} num_parallel_calls=tf.data.AUTOTUNE"
    if effects.Effect.PYTHON in found:
        return f"{remedy}, if its Python keeps no state and draws no random numbers."
    return f"{remedy}."


def _is_same_each_epoch(dataset: tf.data.Dataset) -> bool:
    traits, nodes = iterators.traits(dataset), list(datasets.walk(dataset))
    ops = (op for node in nodes for op in datasets.operations(node))
    return not (
        traits.outside
        or traits.shuffles
        or any(datasets.kind(node) in ("random", "repeat") for node in nodes)
        or any(datasets.has_note(node) or not datasets.keeps_order(node) for node in nodes)
        or any(draws.is_draw(op) or op.type.startswith(("Random", "Shuffle")) for op in ops)
    )
