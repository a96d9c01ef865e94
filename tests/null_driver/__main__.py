"""Run a command over the null driver: python -m tests.null_driver --gpus=4 -- python train.py"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.null_driver import A100, GIB, Driver, build, record


def main():
    parser = argparse.ArgumentParser("python -m tests.null_driver", description=__doc__)
    parser.add_argument("--gpus", type=int, default=2)
    parser.add_argument("--gib", type=float, default=16, help="the memory of each")
    parser.add_argument("command", nargs="+")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="null-driver-") as name:
        driver = Driver(Path(name), Path(name))
        build.everything(driver.libraries)
        driver.set(*[A100(total=int(arguments.gib * GIB))] * arguments.gpus)
        status = subprocess.call(arguments.command, env=os.environ | driver.for_tensorflow)
        if not status:
            record.take_collectives(driver.folder)
    return status


sys.exit(main())
