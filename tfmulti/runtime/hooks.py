"""Install the hooks around Keras's functions. The table of patches gives the reasons."""

import functools

from tfmulti.checkpoint import backup, local_copy, saving, tf_checkpoints
from tfmulti.compat.patching import patches, table
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.multiworker import agreement, random_state
from tfmulti.runtime import callbacks, distribution, keras2, models, new_variables
from tfmulti.training import sharding, trace
from tfmulti.training.hooks import adam, batch_norm, optimizers


def install(group: Group) -> None:
    """Install the hooks that `group` needs. A scope of one device leaves the step untouched."""
    _for_models()
    _for_checkpoints()
    for_variables()
    if group.replicas > 1:
        _for_step()
    if group.workers > 1:
        _for_workers()
    sharding.connect(group)


@functools.cache
def for_variables() -> None:
    distribution.install()
    patches.install({"Variable._initialize": new_variables.initialize})


@functools.cache
def _for_models() -> None:
    patches.report_strategy(models.strategy_of)
    patches.install(
        {
            "Trainer.__init__": models.new_model,
            "BaseTrainer.compile": models.compile_model,
            "Trainer.fit": models.fit,
            "Trainer.evaluate": models.loop,
            "Trainer.predict": models.loop,
            "Trainer.train_on_batch": models.loop,
            "Trainer.test_on_batch": models.loop,
            "Trainer.predict_on_batch": models.loop,
            "Trainer.make_train_function": models.make_function("train"),
            "Trainer.make_test_function": models.make_function("test"),
            "Trainer.make_predict_function": models.make_function("predict"),
            "trainer.TFEpochIterator": models.epoch_iterator,
            "BaseTrainer._resolve_auto_jit_compile": models.auto_jit,
            "tf.compat.v1.reset_default_graph": groups.keep_open,
        }
    )


@functools.cache
def _for_checkpoints() -> None:
    patches.install(
        {
            "saving_lib.save_model": saving.save,
            "saving_lib.save_weights_only": saving.save,
            "legacy_h5_format.save_model_to_hdf5": saving.save,
            "Model.export": saving.export,
            "io_utils.print_msg": saving.print_message,
            "BackupAndRestore._save_model": backup.back_up,
            "BackupAndRestore.on_train_begin": backup.restore,
            "BackupAndRestore.on_train_end": backup.drop,
            "CallbackList.set_model": callbacks.set_model,
        }
    )


@functools.cache
def _for_step() -> None:
    patches.report_replicas(trace.replicas)
    keras2.watch()
    patches.install(
        {
            "loss.scale_loss_for_distribution": optimizers.unscaled,
            "loss.unscale_loss_for_distribution": optimizers.unscaled,
            "tf.nn.compute_average_loss": optimizers.unscaled,
            "tf.nn.scale_regularization_loss": optimizers.unscaled,
            "BaseOptimizer.apply": optimizers.apply,
            "LossScaleOptimizer.apply": optimizers.apply,
            "Optimizer.add_variable_from_reference": optimizers.add_slot,
            "Adam._backend_update_step": adam.update,
            "BaseVariable.assign": sharding.assign,
            "Layer._clear_losses": trace.begin_call,
            "BatchNormalization.call": batch_norm.call,
        }
    )


@functools.cache
def _for_workers() -> None:
    patches.install(
        {
            "ModelCheckpoint._save_model": saving.checkpoint,
            "CSVLogger.on_train_begin": saving.csv,
            "TensorBoard.set_model": saving.tensorboard,
            "io_utils.ask_to_proceed_with_overwrite": saving.ask_to_overwrite,
            "Dataset.shuffle": random_state.shuffle,
            "Model.load_weights": local_copy.load_weights,
            "Layer.set_weights": agreement.forget,
            **{f"{owner}.load_model": local_copy.load_model for owner in table.LOADERS},
        }
    )
    tf_checkpoints.install()
