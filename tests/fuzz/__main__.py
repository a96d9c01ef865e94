"""Compare many random programs with one device, and print those that differ, shrunk."""

import argparse
import collections
import gc
import logging
import os
import sys


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--programs", type=int, default=100)
    parser.add_argument("--devices", type=int, default=3)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--xla", action="store_true")
    parser.add_argument("--shard", default="none")
    parser.add_argument("--model_axis", type=int, default=1, help="its size, in a mesh")
    given = parser.parse_args()
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TFMULTI_REHEARSE=str(given.rehearse))
    from tests.fuzz.problems import UNFIT, Problem, Setting
    from tfmulti.partition import partitioner

    partitioner.STRICT = True
    setting = Setting(given.devices, given.xla, given.shard, given.model_axis)
    with setting.scope():
        logging.disable(logging.WARNING)
    gc.freeze()  # or every collection walks all of TensorFlow's modules
    counts = collections.Counter()
    for seed in range(given.first, given.first + given.programs):
        problem = Problem(seed, setting)
        fault = problem.fault()
        counts["skipped" if fault == UNFIT else "failed" if fault else "passed"] += 1
        if seed % 20 == 19:
            print(f"Up to seed {seed}: {dict(counts)}", flush=True)
        if fault not in (None, UNFIT):
            problem.shrink()
            print(problem, fault, sep="\n", flush=True)
    print(", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "skipped")))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
