"""The hooks for saving and resuming that every scope needs."""

from tfmulti.checkpoint import backup, preemption, saving
from tfmulti.compat import points
from tfmulti.compat import saving as saving_points


def connect() -> None:
    """Install them. Call it once."""
    points.install({"fit": preemption.fit})
    saving_points.install(
        {
            **dict.fromkeys(("save_model", "save_weights", "save_h5"), saving.save),
            "export": saving.export,
            "back_up": backup.back_up,
            "restore": backup.restore,
            "drop_backup": backup.drop,
            "callbacks": backup.arrange,
            "train_begin": preemption.train_begin,
            "epoch_begin": preemption.epoch_begin,
            "batch_end": preemption.batch_end,
            "test_begin": preemption.test_begin,
            "test_batch_end": preemption.test_batch_end,
            "epoch_end": preemption.epoch_end,
            "train_end": preemption.train_end,
        }
    )
