"""`tfmulti doctor`."""

import argparse
import dataclasses
import json

from tfmulti.cli import display, options
from tfmulti.diagnosis.doctor import facts
from tfmulti.log import counted

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_probing(parser, timeout=60)


def run(arguments: argparse.Namespace) -> int:
    asked = options.devices(arguments)
    with display.console(stderr=True).status("Trying TensorFlow in another process"):
        findings = facts.examine(asked, arguments.timeout)
    faults = sum(finding.status == "fault" for finding in findings)
    if arguments.json:
        checks = [dataclasses.asdict(finding) for finding in findings]
        print(json.dumps({"ok": not faults, "checks": checks}, indent=2))
        return int(bool(faults))
    table = display.table("Check", "Status", "Finding", wrap=("Finding",))
    for finding in findings:
        first, *rest = finding.detail.splitlines()
        status = display.plain(finding.status, _COLOURS[finding.status])
        table.add_row(display.plain(finding.check), status, display.plain(first))
        for line in filter(None, [*rest, finding.fix]):
            table.add_row("", "", display.plain(line, "bold" if line == finding.fix else ""))
    display.show(table, display.console())
    print(f"\n{counted(faults, 'fault')} found." if faults else "\nNo fault found.")
    return int(bool(faults))
