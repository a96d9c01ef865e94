"""The table of patches is complete, the manual shows it, and plain code does not notice them."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tfmulti.compat.patching import table

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.core


@pytest.fixture(scope="module")
def told():
    command = [sys.executable, "-m", "tests.compat.patching"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_code_outside_any_scope_computes_and_writes_exactly_what_it_did(told):
    assert told["after"] == told["before"]


def test_exactly_the_names_in_the_table_are_replaced(told):
    absent = (table.When.BRIEFLY, table.When.KERAS_2)
    lasting = [patch for patch in table.PATCHES if patch.when not in absent]
    listed = {name for patch in lasting for name in patch.names}
    in_some_releases = {"base_trainer._uses_multi_replica_tf_distribute"}
    assert set(told["replaced"]) | in_some_releases == listed


def test_each_name_has_one_hook():
    names = [name for patch in table.PATCHES for name in patch.names]
    assert len(names) == len(set(names))


def markdown():
    lines = ["| Installed by | Replaced | Why |", "|---|---|---|"]
    for (when, reason), patches in itertools.groupby(table.PATCHES, lambda p: (p.when, p.reason)):
        names = ", ".join(f"`{name}`" for patch in patches for name in patch.names)
        lines.append(f"| {when.value} | {names} | {reason} |")
    return "\n".join(lines) + "\n"


def test_the_manual_shows_the_table():
    assert markdown() in (ROOT / "docs" / "patches.md").read_text(encoding="utf-8"), markdown()
