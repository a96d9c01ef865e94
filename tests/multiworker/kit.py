"""Run scenarios in real worker processes, and read what each worker returned."""

import functools
import os
import pickle
import subprocess
from pathlib import Path

from tests.null_driver import TFMULTI

ROOT = Path(__file__).parents[2]


def launch(folder, workers, scenarios, *options):
    """Run `tests.multiworker.scenarios` under `tfmulti launch`, and return the ended process."""
    program = ["tests.multiworker.scenarios", str(folder), *scenarios]
    return launch_module(folder, workers, program, *options)


def launch_module(folder, workers, program, *options):
    """The same for any `program`, which is a module's name and its arguments."""
    command = [
        *TFMULTI,
        "launch",
        f"--workers={workers}",
        "--devices=cpu",
        *options,
        "--",
        "-m",
        *program,
    ]
    return subprocess.run(
        command, env=environment(), cwd=folder, capture_output=True, text=True, timeout=900
    )


def environment(**more):
    return {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "-1", **more}


def write_whole(path, data):
    """For a file that another process waits for."""
    Path(f"{path}.part").write_bytes(data)
    os.replace(f"{path}.part", path)


def results(folder, workers, output, name):
    """What each worker returned from a scenario."""
    files = [Path(folder, f"{name}.{worker}.pickle") for worker in range(workers)]
    assert all(file.exists() for file in files), output[-6000:]
    return [pickle.loads(file.read_bytes()) for file in files]


def job(folder, workers, scenarios, *options):
    """Launch, and return a function from a scenario's name to its results."""
    process = launch(folder, workers, scenarios, *options)
    read = functools.partial(results, folder, workers, process.stdout + process.stderr)
    read.process, read.folder = process, folder
    return read


def chosen(request, names):
    """Those of a job's scenarios that a test of this run takes as its `name`."""
    tests = (item for item in request.session.items if item.module is request.module)
    wanted = {test.callspec.params.get("name") for test in tests if hasattr(test, "callspec")}
    return [name for name in names if name in wanted]
