"""Choose the share of the `thorough` tests that runs for this commit, and mark it `share`."""

import functools
import os
import subprocess
import zlib
from pathlib import Path

import pytest

SHARES = 32


@functools.cache
def number():
    """From SHARE, or else from the commit's hash. A tree that is no checkout gets the first."""
    if given := os.environ.get("SHARE"):
        return int(given) % SHARES
    command, folder = "git rev-parse HEAD", Path(__file__).parent
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)
    return 0 if done.returncode else int(done.stdout, 16) % SHARES


def pytest_report_header():
    return f"thorough tests marked `share`: SHARE={number()} of 0 to {SHARES - 1}"


def pytest_itemcollected(item):
    if (
        item.get_closest_marker("thorough")
        and zlib.crc32(item.nodeid.encode()) % SHARES == number()
    ):
        item.add_marker(pytest.mark.share)
