"""Hand claimed GPUs to a command."""

import os
from typing import TypedDict

from tfmulti.hardware import claims, survey
from tfmulti.hardware.reservation import Reservation


class PopenOptions(TypedDict):
    """Arguments for `subprocess.Popen`."""

    env: dict[str, str]
    pass_fds: list[int]


def as_flag(name: str, value: object) -> str:
    return f"--{name}" if value is True else f"--{name} {value}"


def popen_options(reservation: Reservation) -> PopenOptions:
    """The `env` and `pass_fds` that give a child these GPUs, and the claims on them."""
    uuids = ",".join(reservation.plan.uuids)
    # The choice has been made, and these would choose again among the chosen.
    spent = ("TFMULTI_DEVICES", "TFMULTI_NUM_GPUS")
    environment = {name: value for name, value in os.environ.items() if name not in spent}
    # With the locks open in the child too, the claims last while it does, whatever befalls us.
    descriptors = (claim.descriptor for claim in reservation.claims.values())
    locks = [descriptor for descriptor in descriptors if descriptor is not None]
    return {
        "env": {**environment, survey.VISIBLE_DEVICES: uuids, claims.INHERITED: uuids},
        "pass_fds": locks,
    }
