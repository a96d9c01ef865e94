"""The hooks for saving and resuming that every scope needs."""

from tfmulti.checkpoint import backup, saving
from tfmulti.compat import saving as saving_points


def connect() -> None:
    """Install them. Call it once."""
    saving_points.install(
        {
            **dict.fromkeys(("save_model", "save_weights", "save_h5"), saving.save),
            "export": saving.export,
            "back_up": backup.back_up,
            "restore": backup.restore,
            "drop_backup": backup.drop,
            "callbacks": backup.arrange,
        }
    )
