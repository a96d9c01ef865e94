"""`tfmulti test`."""

import argparse
import dataclasses
import json

from tfmulti.cli import display, options
from tfmulti.diagnosis.self_test import reporting
from tfmulti.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_probing(parser, timeout=300)


def run(arguments: argparse.Namespace) -> int:
    asked, console = options.devices(arguments), display.console(stderr=True)
    with console.status("Loading TensorFlow") as status:

        def show(stage: str) -> None:
            line = stage[0].upper() + stage[1:]
            status.update(line)
            if not console.is_terminal:
                logger.info("%s.", line)

        report = reporting.run(asked, arguments.timeout, show)
    print(json.dumps(dataclasses.asdict(report), indent=2) if arguments.json else report)
    return int(not report.ok)
