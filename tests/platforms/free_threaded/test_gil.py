import importlib
import sys

import pytest
from child import run_child
from support import run


@pytest.mark.parametrize("package", ["sharedmem", "qnn_exec"])
def test_importing_turns_the_gil_on(package):
    def child(package):
        before = sys._is_gil_enabled()
        importlib.import_module(package)
        print(before, sys._is_gil_enabled())

    assert run_child(child, package).stdout == "False True\n"


@pytest.mark.parametrize("package", ["sharedmem", "qnn_exec"])
def test_a_gil_that_is_forced_off_is_refused(package):
    result = run(sys.executable, "-X", "gil=0", "-c", f"import {package}", status=1)
    assert "ImportError: sharedmem needs the GIL" in result.stderr


def test_a_gil_that_is_asked_for_brings_no_warning():
    run(sys.executable, "-W", "error", "-c", "import qnn_exec", env={"PYTHON_GIL": 1})
