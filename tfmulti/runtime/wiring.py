"""Connect the engine to the hook points. Done once, when the first scope opens."""

import functools

from tfmulti.checkpoint import backup, saving
from tfmulti.compat import points, variables
from tfmulti.compat import saving as saving_points
from tfmulti.devices.group import Group
from tfmulti.engine import gradients, layers, losses, metrics, seeds
from tfmulti.multiworker import agreement
from tfmulti.runtime import models
from tfmulti.training import adam, batch_norm, logs, optimizers


def connect(group: Group) -> None:
    """Install the hooks that `group` needs. A scope of one device leaves the step untouched."""
    _connect_models()
    if group.replicas > 1:
        _connect_step()
    if group.workers > 1:
        _connect_workers()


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
        }
    )
    saving_points.install(
        {
            **dict.fromkeys(("save_model", "save_weights", "save_h5"), saving.save),
            "back_up": backup.back_up,
            "restore": backup.restore,
            "drop_backup": backup.drop,
            "callbacks": backup.arrange,
        }
    )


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


@functools.cache
def _connect_step() -> None:
    variables.allow_numbers()
    ends = ("batch_end", "test_batch_end", "predict_batch_end")
    saving_points.install(dict.fromkeys(ends, logs.batch_end))
    points.install(
        {
            "loss": losses.call,
            "reduce_loss": losses.reduce,
            "scale_loss": losses.unscaled,
            "unscale_loss": losses.unscaled,
            "average_loss": losses.average,
            "regularization_loss": losses.regularization,
            "add_loss": layers.add_loss,
            "own_losses": layers.own_losses,
            "clear_losses": layers.begin_call,
            "set_attribute": layers.set_attribute,
            "vectorize_text": layers.vectorize_text,
            "call_function": layers.call_function,
            "moments": batch_norm.moments,
            "gradient": gradients.gradient,
            "apply": optimizers.apply,
            "adam": adam.update,
            "next_seed": seeds.next_seed,
            "op_seed": seeds.op_seed,
            "update_metric": metrics.update,
            "read_metric": metrics.read_or_reset,
            "reset_metric": metrics.read_or_reset,
        }
    )
