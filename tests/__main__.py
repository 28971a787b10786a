"""Bazel's entry point. Without this call, a `py_test` would pass having run nothing."""

import sys

import pytest

sys.exit(pytest.main(["--quiet", "-p", "no:cacheprovider", *sys.argv[1:]]))
