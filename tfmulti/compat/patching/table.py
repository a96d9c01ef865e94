"""Every function of Keras and TensorFlow that tfmulti replaces, with the reason.

A patch stays for the life of the process, and calls the original for code outside any scope.
`patches.py` installs only what stands here, and docs/patches.md shows this table.
"""

import dataclasses
import enum


class When(enum.Enum):
    """What installs a patch."""

    SCOPE = "Any scope"
    DEVICES = "Several devices"
    WORKERS = "Several workers"
    INIT = "`init`"
    INIT_OR_LAUNCH = "`init` or `tfmulti launch`"
    LAUNCH = "`tfmulti launch`"
    KERAS_2 = "Several devices and `tf_keras`"
    DATASET = "`dataset`"
    SPLIT = "`split_model`"
    RETRACING = "A step's second shape of batch"
    BRIEFLY = "Only during one call or block"


@dataclasses.dataclass(frozen=True)
class Patch:
    when: When
    owner: str  # a key of OWNERS
    attributes: str  # separated by spaces
    reason: str

    @property
    def names(self) -> list[str]:
        return [f"{self.owner}.{attribute}" for attribute in self.attributes.split()]


_TRAINER = "keras.src.backend.tensorflow.trainer"
_BASE = "keras.src.trainers.trainer"
_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"

# Where each owner is. Of several places the first that exists counts, since Keras renames classes.
OWNERS = {
    "Adam": "keras.optimizers:Adam",
    "BackupAndRestore": "keras.callbacks:BackupAndRestore",
    "BaseOptimizer": "keras.src.optimizers.base_optimizer:BaseOptimizer",
    "BaseTrainer": f"{_BASE}:BaseTrainer {_BASE}:Trainer",
    "BaseVariable": "keras.src.backend.common.variables:Variable",
    "BatchNormalization": "keras.layers:BatchNormalization",
    "CSVLogger": "keras.callbacks:CSVLogger",
    "CallbackList": "keras.callbacks:CallbackList",
    "Checkpoint": "tensorflow:train.Checkpoint",
    "CheckpointManager": "tensorflow:train.CheckpointManager",
    "ConcreteFunction": f"{_FUNCTIONS}.concrete_function:ConcreteFunction",
    "Context": "tensorflow.python.eager.context:Context",
    "Dataset": "tensorflow:data.Dataset",
    "Function": "keras:Function",
    "Layer": "keras:Layer",
    "LossScaleOptimizer": "keras.optimizers:LossScaleOptimizer",
    "Model": "keras:Model",
    "ModelCheckpoint": "keras.callbacks:ModelCheckpoint",
    "Optimizer": "keras:Optimizer",
    "OwnedIterator": "tensorflow.python.data.ops.iterator_ops:OwnedIterator",
    "PolymorphicFunction": f"{_FUNCTIONS}.polymorphic_function:Function",
    "RaggedTensor": "tensorflow:RaggedTensor",
    "SparseTensor": "tensorflow:SparseTensor",
    "SymbolicTensor": "tensorflow.python.framework.ops:SymbolicTensor",
    "StrategyBase": "tensorflow.python.distribute.distribute_lib:StrategyBase",
    "TFOptimizer": "keras.src.backend.tensorflow.optimizer:TFOptimizer",
    "TensorBoard": "keras.callbacks:TensorBoard",
    "Trainer": f"{_TRAINER}:TensorFlowTrainer {_TRAINER}:Trainer",
    # Not `keras.Variable`, which in some releases is a subclass that Keras itself does not use.
    "Variable": "keras.src.backend.tensorflow:Variable",
    "base_trainer": _BASE,
    "distribution_lib": "keras.src.backend.tensorflow.distribution_lib",
    "io_utils": "keras.src.utils.io_utils",
    "keras.models": "keras.models",
    "keras.saving": "keras.saving",
    "legacy_h5_format": "keras.src.legacy.saving.legacy_h5_format",
    "loss": "keras.src.losses.loss",
    "pfor": "tensorflow.python.ops.parallel_for.pfor",
    "saving_lib": "keras.src.saving.saving_lib",
    "tf.compat.v1": "tensorflow:compat.v1",
    "tf.keras.models": "keras._tf_keras.keras.models",
    "tf.keras.saving": "keras._tf_keras.keras.saving",
    "tf.nn": "tensorflow:nn",
    "tf.train": "tensorflow:train",
    "tf_keras.Model": "tf_keras:Model",
    "tf_keras.Optimizer": "tf_keras:optimizers.Optimizer",
    "tf_keras.legacy.Optimizer": "tf_keras:optimizers.legacy.Optimizer",
    "trainer": _TRAINER,
}

LOADERS = ("keras.models", "keras.saving", "tf.keras.models", "tf.keras.saving")
KERAS_2 = Patch(
    When.KERAS_2,
    "tf_keras.Model",
    "fit evaluate predict train_on_batch test_on_batch predict_on_batch",
    "A Keras 2 model would not get one device's result, so it is refused.",
)


def _patches(when: When, *entries: tuple[str, str, str]) -> list[Patch]:
    return [
        Patch(when, owner, attributes, reason)
        for owners, attributes, reason in entries
        for owner in owners.split()
    ]


PATCHES = (
    *_patches(
        When.SCOPE,
        ("Trainer", "__init__", "A model belongs to the scope that it is made in."),
        ("BaseTrainer", "compile", "The optimizer and the metrics must lie where the weights do."),
        (
            "Trainer",
            "fit evaluate predict train_on_batch test_on_batch predict_on_batch",
            "They run on the model's devices, also after the block.",
        ),
        (
            "Trainer",
            "make_train_function make_test_function make_predict_function",
            "Keras's loops get the partitioned step.",
        ),
        ("trainer", "TFEpochIterator", "Keras's loops get batches that are sent to the devices."),
        ("Trainer", "distribute_strategy", "It shows the scope's strategy."),
        ("BaseTrainer", "_resolve_auto_jit_compile", "XLA is chosen as for one GPU."),
        ("base_trainer", "_uses_multi_replica_tf_distribute", "Keras would turn XLA off."),
        (
            "tf.compat.v1",
            "reset_default_graph",
            "`clear_session` would drop the open scope and its dtype.",
        ),
        (
            "distribution_lib",
            "list_devices get_device_count initialize distribute_tensor num_processes process_id",
            "`keras.distribution` shows the scope's devices, and has what it has on JAX.",
        ),
        ("Variable", "_initialize", "A weight gets its copies after `init`, and its layout."),
        ("saving_lib", "save_model save_weights_only", "A file is written whole or not at all."),
        ("legacy_h5_format", "save_model_to_hdf5", "A file is written whole or not at all."),
        ("Model", "export", "A folder is written whole or not at all."),
        ("io_utils", "print_msg", "Only the chief prints, and `export` prints its real path."),
        (
            "BackupAndRestore",
            "_save_model on_train_begin on_train_end",
            "A backup also holds the step, the metrics and the random streams.",
        ),
        (
            "CallbackList",
            "set_model",
            "Around a model's callbacks, a backup follows the run and the workers agree.",
        ),
    ),
    *_patches(
        When.DEVICES,
        ("BaseOptimizer LossScaleOptimizer", "apply", "Keras would update each copy by itself."),
        ("Optimizer", "add_variable_from_reference", "A slot needs copies where its weight has."),
        ("Adam", "_backend_update_step", "Each device repeats the update, so it takes one kernel."),
        ("Layer", "_clear_losses", "A layer from outside the scope needs copies once it is used."),
        ("BatchNormalization", "call", "`sync_batch_norm=False` normalizes each slice by itself."),
        (
            "loss",
            "scale_loss_for_distribution unscale_loss_for_distribution",
            "Eager code in the block has the whole batch, so its loss must not be divided.",
        ),
        (
            "tf.nn",
            "compute_average_loss scale_regularization_loss",
            "Eager code in the block has the whole batch, so its loss must not be divided.",
        ),
        ("StrategyBase", "num_replicas_in_sync", "A step must not divide by this number."),
        ("BaseVariable", "assign", "Keras would put the whole of a sharded value on one GPU."),
    ),
    *_patches(
        When.WORKERS,
        ("ModelCheckpoint", "_save_model", "Only the chief writes."),
        ("CSVLogger", "on_train_begin", "Only the chief writes."),
        ("TensorBoard", "set_model", "Only the chief writes."),
        ("Checkpoint", "save write", "Only the chief writes."),
        ("CheckpointManager", "save", "Only the chief writes."),
        ("Checkpoint", "_maybe_create_save_counter", "The chief may save alone in the block."),
        ("Checkpoint", "read", "All restore the checkpoint that the chief finds."),
        (
            "CheckpointManager",
            "restore_or_initialize latest_checkpoint checkpoints",
            "All restore the checkpoint that the chief finds.",
        ),
        ("tf.train", "latest_checkpoint", "All restore the checkpoint that the chief finds."),
        ("io_utils", "ask_to_proceed_with_overwrite", "Only the chief asks."),
        (" ".join(LOADERS), "load_model", "A worker may not see the file that the chief wrote."),
        ("Dataset", "shuffle", "With no seed, each worker would shuffle in another order."),
        ("Model", "load_weights", "The workers' weights may differ afterwards."),
        ("Layer", "set_weights", "The workers' weights may differ afterwards."),
    ),
    *_patches(
        When.INIT_OR_LAUNCH,
        (
            "Layer",
            "__new__",
            "`init` runs before the first layer, and its dtype holds in any thread.",
        ),
        ("StrategyBase", "__new__", "A script's own mirrored strategy becomes tfmulti's."),
    ),
    *_patches(
        When.INIT,
        (
            "Context",
            "set_visible_devices set_memory_growth set_logical_device_configuration "
            "intra_op_parallelism_threads inter_op_parallelism_threads",
            "A script's own device settings would fail by now, or undo tfmulti's.",
        ),
        ("PolymorphicFunction", "_call", "A `tf.function` that trains runs as a step."),
        ("ConcreteFunction", "_call_flat", "A `tf.function` that trains runs as a step."),
    ),
    *_patches(
        When.LAUNCH,
        ("Context", "_initialize_physical_devices", "The script must see the GPUs it was given."),
        ("Context", "ensure_initialized", "`init` runs before the script's first op."),
    ),
    KERAS_2,
    *_patches(
        When.KERAS_2,
        (
            "tf_keras.Optimizer tf_keras.legacy.Optimizer",
            "apply_gradients",
            "In a step it would update a weight once for each device, so it is refused.",
        ),
    ),
    *_patches(
        When.DATASET,
        ("OwnedIterator", "_create_iterator", "A checkpoint of its iterator must hold its orders."),
    ),
    *_patches(
        When.SPLIT,
        ("Function", "_run_through_graph", "Each layer runs on the device of its stage."),
        ("TFOptimizer", "_all_reduce_sum_gradients", "It would pass all gradients over one GPU."),
    ),
    *_patches(
        When.RETRACING,
        (
            "RaggedTensor SparseTensor SymbolicTensor",
            "shape",
            "Your code must not take an open size, which reads as None, for a number.",
        ),
    ),
    *_patches(
        When.BRIEFLY,
        ("OwnedIterator", "_next_internal", "`with Monitor():` times a loop's wait for input."),
        (
            "pfor",
            "_fallback_converter _pfor_converter_registry",
            "`offload` turns a map for one example into one for a batch.",
        ),
    ),
)

# The parameters that a hook relies on. Installing fails at once if the original lacks one.
PARAMETERS = {
    "Adam._backend_update_step": "grads learning_rate",
    "BaseOptimizer.apply": "grads trainable_variables",
    "BaseTrainer.compile": "optimizer auto_scale_loss",
    "BaseVariable.assign": "value",
    "BatchNormalization.call": "inputs training mask",
    "CallbackList.set_model": "model",
    "Checkpoint.read": "save_path options",
    "Checkpoint.save": "file_prefix options",
    "Checkpoint.write": "file_prefix options",
    "CheckpointManager.save": "checkpoint_number check_interval options",
    "ConcreteFunction._call_flat": "tensor_inputs captured_inputs",
    "Function._run_through_graph": "inputs operation_fn",
    "LossScaleOptimizer.apply": "grads",
    "Model.export": "filepath",
    "ModelCheckpoint._save_model": "epoch batch logs",
    "Optimizer.add_variable_from_reference": "reference_variable",
    "TFOptimizer._all_reduce_sum_gradients": "grads_and_vars",
    "TensorBoard.set_model": "model",
    "Trainer.fit": "x shuffle class_weight",
    "Trainer.make_predict_function": "force",
    "Trainer.make_test_function": "force",
    "Trainer.make_train_function": "force",
    "Variable._initialize": "value",
    "saving_lib.save_model": "model filepath",
    "saving_lib.save_weights_only": "model filepath",
    "trainer.TFEpochIterator": "distribute_strategy",
    **{f"{owner}.load_model": "filepath" for owner in LOADERS},
}
