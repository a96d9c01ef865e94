"""Install the hooks around Keras's functions. The table of patches gives the reasons."""

import functools

from tfmulti.checkpoint import backup, local_copy, preemption, saving, tf_checkpoints
from tfmulti.compat.patching import patches, table
from tfmulti.devices import group as groups
from tfmulti.devices.group import Group
from tfmulti.input import validation
from tfmulti.multiworker import agreement, random_state
from tfmulti.runtime import distribution, keras2, models
from tfmulti.training import sharding, trace, trainer
from tfmulti.training.hooks import adam, batch_norm, logs, optimizers


def install(group: Group) -> None:
    """Install the hooks that `group` needs. A scope of one device leaves the step untouched."""
    _for_models()
    _for_checkpoints()
    distribution.install()
    if group.replicas > 1:
        _for_step()
    if group.workers > 1:
        _for_workers()
    sharding.connect(group)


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
            "Trainer.fit": preemption.fit,
            "saving_lib.save_model": saving.save,
            "saving_lib.save_weights_only": saving.save,
            "legacy_h5_format.save_model_to_hdf5": saving.save,
            "Model.export": saving.export,
            "BackupAndRestore._save_model": backup.back_up,
            "BackupAndRestore.on_train_begin": backup.restore,
            "BackupAndRestore.on_train_end": backup.drop,
            "CallbackList.set_model": backup.arrange,
            "CallbackList.on_train_begin": preemption.train_begin,
            "CallbackList.on_epoch_begin": preemption.epoch_begin,
            "CallbackList.on_train_batch_end": preemption.batch_end,
            "CallbackList.on_test_begin": preemption.test_begin,
            "CallbackList.on_test_batch_end": preemption.test_batch_end,
            "CallbackList.on_epoch_end": preemption.epoch_end,
            "CallbackList.on_train_end": preemption.train_end,
        }
    )


@functools.cache
def _for_step() -> None:
    patches.report_replicas(trace.replicas)
    keras2.watch()
    patches.install(
        {
            "CallbackList.on_train_batch_end": logs.batch_end,
            "CallbackList.on_test_batch_end": logs.batch_end,
            "CallbackList.on_predict_batch_end": logs.batch_end,
            "CallbackList.on_epoch_end": trainer.epoch_end,
            "loss.scale_loss_for_distribution": optimizers.unscaled,
            "loss.unscale_loss_for_distribution": optimizers.unscaled,
            "tf.nn.compute_average_loss": optimizers.unscaled,
            "tf.nn.scale_regularization_loss": optimizers.unscaled,
            "BaseOptimizer.apply": optimizers.apply,
            "LossScaleOptimizer.apply": optimizers.apply,
            "Optimizer.add_variable_from_reference": optimizers.add_slot,
            "Adam._backend_update_step": adam.update,
            "Layer._clear_losses": trace.begin_call,
            "BatchNormalization.call": batch_norm.call,
        }
    )


@functools.cache
def _for_workers() -> None:
    patches.install(
        {
            "Model.export": saving.by_chief,
            "ModelCheckpoint._save_model": saving.checkpoint,
            "CSVLogger.on_train_begin": saving.csv,
            "TensorBoard.set_model": saving.tensorboard,
            "io_utils.print_msg": saving.show,
            "io_utils.ask_to_proceed_with_overwrite": saving.show,
            "Dataset.shuffle": random_state.shuffle,
            "Trainer.fit": validation.fit,
            "Model.load_weights": agreement.forget,
            "Layer.set_weights": agreement.forget,
            "CallbackList.on_train_begin": agreement.train_begin,
            "CallbackList.on_epoch_begin": agreement.epoch_edge,
            "CallbackList.on_epoch_end": agreement.epoch_edge,
            "CallbackList.on_train_end": agreement.epoch_edge,
            "CallbackList.on_train_batch_end": agreement.batch_end,
        }
    )
    loaders = {f"{owner}.load_model": local_copy.load_model for owner in table.LOADERS}
    patches.install({**loaders, "Model.load_weights": local_copy.load_weights})
    tf_checkpoints.install()
