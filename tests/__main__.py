"""Bazel's entry to the suite: it runs a file, where `make test` runs pytest."""

import sys

import pytest

sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
