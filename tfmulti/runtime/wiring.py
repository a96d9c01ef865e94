"""Connect tfmulti to the hook points. Done once, when the first scope opens."""

import functools

from tfmulti.checkpoint import hooks as checkpoint_hooks
from tfmulti.checkpoint import saving, spare
from tfmulti.compat import points
from tfmulti.compat import saving as saving_points
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.multiworker import agreement
from tfmulti.runtime import models
from tfmulti.training import adam, batch_norm, logs, optimizers, sharding, trace, trainer


def connect(group: Group) -> None:
    """Install the hooks that `group` needs. A scope of one device leaves the step untouched."""
    _connect_models()
    if group.replicas > 1:
        _connect_step()
    if group.workers > 1:
        _connect_workers()
    sharding.connect(group)


@functools.cache
def _connect_models() -> None:
    points.report_strategy(models.strategy_of)
    points.install(
        {
            "new_model": models.new_model,
            "compile": models.compile_model,
            "fit": models.fit,
            "evaluate": models.loop,
            "predict": models.loop,
            "train_on_batch": models.loop,
            "test_on_batch": models.loop,
            "predict_on_batch": models.loop,
            "make_train_function": models.make_function("train"),
            "make_test_function": models.make_function("test"),
            "make_predict_function": models.make_function("predict"),
            "epoch_iterator": models.epoch_iterator,
            "auto_jit": models.auto_jit,
            "reset_graph": groups.keep_open,
        }
    )
    checkpoint_hooks.connect()


@functools.cache
def _connect_workers() -> None:
    saving_points.install(
        {
            "export": saving.by_chief,
            "checkpoint": saving.checkpoint,
            "csv": saving.csv,
            "tensorboard": saving.tensorboard,
            **dict.fromkeys(("print", "ask"), saving.show),
            **dict.fromkeys(("load_weights", "set_weights"), agreement.forget),
            "train_begin": agreement.train_begin,
            **dict.fromkeys(("epoch_begin", "epoch_end", "train_end"), agreement.epoch_edge),
            "batch_end": agreement.batch_end,
        }
    )
    loaders = {f"{name}.load_model": spare.load_model for name in saving_points.LOADERS}
    saving_points.install({**loaders, "load_weights": spare.load_weights})


@functools.cache
def _connect_step() -> None:
    ends = ("batch_end", "test_batch_end", "predict_batch_end")
    saving_points.install({**dict.fromkeys(ends, logs.batch_end), "epoch_end": trainer.epoch_end})
    losses = ("scale_loss", "unscale_loss", "average_loss", "regularization_loss")
    points.report_replicas(trace.replicas)
    points.install(
        {
            **dict.fromkeys(losses, optimizers.unscaled),
            **dict.fromkeys(("apply", "apply_scaled"), optimizers.apply),
            "add_slot": optimizers.add_slot,
            "adam": adam.update,
            "begin_call": trace.begin_call,
            "batch_norm": batch_norm.call,
        }
    )
