"""Values that each worker makes for itself in a step, and that all must go on with alike."""

import tensorflow as tf

from tfmulti.compat.graph import functions
from tfmulti.partition.layouts import Site, Value
from tfmulti.partition.lowering import collectives
from tfmulti.partition.nodes import Builder, Tensor, Transfer

_DIFFERENT = (
    "A step has taken different data from an iterator on each worker. To use the data of the "
    "chief, set worker_data=same. To use that of all workers, set worker_data=own, call "
    "next(iterator) outside the step and pass the batch."
)
_FINGERPRINT = 8  # bytes


def is_data(site: Site) -> bool:
    """Whether the op gives what an iterator has yielded, or whether it has."""
    if site.op.type.startswith("Optional") and site.inputs:
        maker = site.inputs[0].origin
        while maker and maker.op.type == "Identity":
            maker = maker.inputs[0].origin
        return maker is not None and maker.op.type == "IteratorGetNextAsOptional"
    return site.op.type.startswith("IteratorGetNext")


def agree(builder: Builder, site: Site, outputs: list[Value]) -> None:
    """Python and random draws may give each worker something else, so the chief's counts.

    So does the chief's data, if the user has said so. Otherwise all workers' must be equal.
    """
    mesh = builder.mesh
    for value in outputs if mesh.workers > 1 and not mesh.is_outer else ():
        if value.dtype in (tf.resource, tf.variant):
            continue
        if mesh.compares_data and is_data(site):
            value.tensor = _compared(builder, site, value.tensor)
        else:
            transfer = Transfer("all-reduce", value.shape, value.dtype, site.op)
            value.tensor = collectives.from_chief(builder, value.tensor, transfer)


def _compared(builder: Builder, site: Site, tensor: Tensor) -> Tensor:
    """The tensor, once all workers are known to have the same. Else the step fails on all."""

    def on_host(op_type: str, *inputs: Tensor | list[Tensor], **attrs: object) -> Tensor:
        made = builder.op(op_type, *inputs, **attrs)
        made.node.on_host = made.node.once = True
        return made

    constant = builder.constant
    text = on_host("Reshape", on_host("SerializeTensor", tensor), constant([1]))
    own = on_host("Fingerprint", text, constant(b"farmhash64", tf.string))
    with builder.along(builder.mesh.everyone):
        own = on_host("Cast", own, DstT=tf.float32)
        everyone = collectives.stack(builder, own, (1, _FINGERPRINT), site.op)
    is_same = on_host("All", on_host("Equal", everyone, own), constant([0, 1, 2]))
    types = functions.to_attrs("Assert", T=[tf.string])
    inputs = [is_same, constant(_DIFFERENT.encode(), tf.string)]
    check = site.block.add("Assert", inputs, [], attrs=types, once=True, on_host=True)
    checked = on_host("Identity", tensor)
    checked.node.after = [check]
    return checked
