"""docs/reference.md names all that is public and nothing else, and docstrings' examples run."""

import argparse
import ast
import dataclasses
import doctest
import importlib
import inspect
import pathlib
import re
import sys

import pytest
import tensorflow  # noqa: F401  (so that this process gets its logical CPUs)
from absl import flags
from absl.testing import flagsaver

import tfmulti
from tfmulti.cli.main import COMMANDS
from tfmulti.config import flags as our_flags
from tfmulti.config.options import OPTIONS
from tfmulti.config.settings import Settings
from tfmulti.diagnosis.check import CheckReport
from tfmulti.diagnosis.explain import Explanation, Gather
from tfmulti.diagnosis.monitor.gpu_usage import GpuUse
from tfmulti.diagnosis.monitor.verdict import Report
from tfmulti.model_parallel.plan import SplitPlan, Stage

ROOT = pathlib.Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^#+ `?(.*?)`?\n(.*?)(?=^#|\Z)", PAGE, re.S | re.M))
FUNCTIONS = [name for name in tfmulti.__all__ if name != "Error"]
TAKE_SETTINGS = ("scope", "init")
RESULTS = {
    "Monitor": (Report, GpuUse),
    "check": (CheckReport,),
    "explain": (Explanation, Gather),
    "split_model": (SplitPlan, Stage),
}


def block(section):
    return re.search(r"```\w+\n(.*?)```", SECTIONS[section], re.S)[1]


def quoted(section):
    """The words that a section sets in backticks, outside its blocks of code."""
    return set(re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", SECTIONS[section], flags=re.S)))


def table(section, heading):
    """The cells of each line of the table whose first column has this heading."""
    found = re.search(rf"^\| {heading}.*\n.*\n((?:\|.*\n)+)", SECTIONS[section], re.M)
    return [line[2:-2].split(" | ") for line in found[1].splitlines()] if found else []


def first_column(section, heading):
    cells = " ".join(line[0] for line in table(section, heading))
    return set(re.findall(r"`([-\w]+)[^`]*`", cells))


def parameters(function):
    return list(inspect.signature(function).parameters.values())


def arguments(name):
    return {each.name for each in parameters(getattr(tfmulti, name))}


def test_every_public_name_and_command_has_a_section():
    expected = [*tfmulti.__all__, *(f"tfmulti {command}" for command in COMMANDS)]
    assert sorted(re.findall(r"^### `(.*)`$", PAGE, re.M)) == sorted(expected)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signature(name):
    names = {"flags": flags}
    exec(f"def {block(name).strip().removeprefix('tfmulti.')}: pass", names)
    actual = [each.replace(annotation=each.empty) for each in parameters(getattr(tfmulti, name))]
    assert parameters(names[name]) == actual


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_argument_is_explained(name):
    if name in TAKE_SETTINGS:
        assert first_column("Settings", "Argument") == arguments(name)
    else:
        assert first_column(name, "Argument") <= arguments(name) <= quoted(name)


@pytest.mark.parametrize("name", RESULTS)
def test_every_field_of_a_result_is_explained(name):
    fields = {field.name for kind in RESULTS[name] for field in dataclasses.fields(kind)}
    assert {field for field in fields if not field.startswith("_")} <= quoted(name)
    assert first_column(name, "Field") <= fields.union(*map(dir, RESULTS[name]))


def test_settings_have_their_flags_and_variables():
    lines = table("Settings", "Argument") + table("Settings", "Flag")
    listed = [(line[0].strip("`-"), line[1].strip("`")) for line in lines]
    assert sorted(listed) == sorted((each.name, each.variable) for each in OPTIONS if each.help)


def test_defaults_of_settings():
    for name, _, default, _ in table("Settings", "Argument"):
        value = ast.literal_eval(default.strip("`")) if default.startswith("`") else None
        assert getattr(Settings(), name.strip("`")) == value, name


def test_every_variable_is_listed():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tfmulti/**/*.py"))
    used = {*re.findall(r"TFMULTI_[A-Z_]+", source), *(each.variable for each in OPTIONS)}
    assert set(re.findall(r"TFMULTI_[A-Z_]+", PAGE)) == used


@pytest.mark.parametrize("command", COMMANDS)
def test_options_of_a_command(command):
    parser, section = argparse.ArgumentParser(add_help=False), f"tfmulti {command}"
    importlib.import_module(f"tfmulti.cli.{command}").add_arguments(parser)
    shown = [each for each in parser._actions if each.help != argparse.SUPPRESS]
    options = {each.option_strings[0]: each.default for each in shown if each.option_strings}

    usage = set(re.findall(r"--\w+", block(section)))
    assert first_column(section, "Option") <= usage
    assert usage <= first_column(section, "Option") | first_column("Commands", "Option")
    if "[SETTINGS]" in block(section):
        usage |= {f"--{each.name}" for each in OPTIONS if each.help}
    assert usage == options.keys()

    for option, default in options.items():
        if type(default) in (int, float):
            own = [line[1] for line in table(section, "Option") if option in line[0]]
            stated = rf"(default is|timeout (is|of)) {default:g}\b"
            assert re.search(stated, own[0] if own else " ".join(SECTIONS[section].split())), option


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_names_every_argument(name):
    heads = re.findall(r"^ +(\w+(?:, \w+)*):", inspect.getdoc(getattr(tfmulti, name)), re.M)
    assert arguments(name) <= {word for head in heads for word in head.split(", ")}


@pytest.fixture
def undefined_flags(monkeypatch):
    """`define_flags` ends with the test that called it, as `init` does through conftest.py."""
    monkeypatch.setattr(our_flags._definitions, "registries", ())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    with flagsaver.flagsaver():
        yield


@pytest.mark.usefixtures("undefined_flags")
@pytest.mark.parametrize("name", tfmulti.__all__)
def test_docstring_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TFMULTI_DEVICES", "cpu")
    monkeypatch.setenv("TFMULTI_VIRTUAL_DEVICES", "2")
    text = inspect.getdoc(getattr(tfmulti, name))
    names = {"__name__": "__main__"}  # AutoGraph fails on a function that belongs to no module
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    report = []
    failed, attempted = runner.run(example, out=report.append)
    assert attempted, "the docstring has no >>> example"
    assert not failed, "".join(report)
