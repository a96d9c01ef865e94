"""What `tfmulti queue` costs for each job as the list grows, and how soon `tfmulti run` starts.

    python benchmarks/queue_cost.py

The GPUs are the null driver's four, so this needs a C compiler and no GPU.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

JOBS = flags.DEFINE_list("jobs", ["100", "1000"], "Lengths of the lists.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Runs of each; the median counts.", lower_bound=1)

ROOT = Path(__file__).resolve().parent.parent


def seconds(arguments: list[str], environment: dict[str, str]) -> float:
    times = []
    for _ in range(REPEATS.value):
        start = time.perf_counter()
        command = [sys.executable, "-m", "tfmulti", *arguments]
        subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, check=True)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main(_: list[str]) -> None:
    sys.path.insert(0, str(ROOT))
    from tests import null_driver

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        null_driver.build.listing(folder)
        environment = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("TFMULTI_", "CUDA_"))},
            **null_driver.Driver(folder, folder).environment,
            "TFMULTI_LOCK_DIR": str(folder / "claims"),
        }

        def queue(jobs: int) -> float:
            path = folder / f"{jobs}.txt"
            path.write_text("".join(f"true {i}\n" for i in range(jobs)))
            return seconds(["queue", str(path)], environment)

        print(f"tfmulti run -- true: {seconds(['run', '--', 'true'], environment):.3f} s")
        # Taken off the others, or it would flatter the long lists.
        start_up = queue(1)
        print(f"a queue of 1 job: {start_up:.3f} s")
        costs = {jobs: (queue(jobs) - start_up) / (jobs - 1) for jobs in map(int, JOBS.value)}
    shortest = min(costs)
    for jobs, cost in costs.items():
        ratio = cost / costs[shortest]
        print(f"{jobs} jobs: {cost * 1000:.1f} ms each, {ratio:.2f} times the cost at {shortest}")


if __name__ == "__main__":
    app.run(main)
