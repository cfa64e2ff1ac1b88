import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent
PROJECT = TESTS.parent
SAMPLES = TESTS / "samples"
MIB = 1 << 20


def run(*command, env=None, status=0, timeout=600, **options):
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, **{name: str(value) for name, value in (env or {}).items()}},
        **options,
    )
    assert result.returncode == status, f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def python(code, *arguments, **options):
    """Run code in a new interpreter that has os, sys, np, sm and raises, and can import from tests/."""
    prelude = f"import os, sys; sys.path.insert(0, {str(TESTS)!r}); "
    prelude += "import numpy as np, sharedmem as sm; from support import raises"
    return run(sys.executable, "-c", f"{prelude}\n{textwrap.dedent(code)}", *arguments, **options)


def raises(kind, function, *arguments, **keywords):
    """The message of the expected error. For child processes, where pytest is slow to import."""
    try:
        function(*arguments, **keywords)
    except kind as error:
        return str(error)
    raise AssertionError(f"no {kind} from {function}")


def compile_c(output, *arguments):
    run(
        "gcc", "-std=c11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-o", output, *arguments
    )
    return output


def address(array):
    return array.__array_interface__["data"][0]


def memfd(data, flags=None):
    fd = os.memfd_create("test", os.MFD_CLOEXEC if flags is None else flags)
    os.write(fd, data)
    return fd
