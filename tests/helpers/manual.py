"""Runs a page of the manual as its reader would: `python manual.py PAGE`.

Its Python blocks share one namespace, and the commands of its shell blocks run between them, with no shell.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from support import HELPERS, PROJECT, SAMPLES, run

PROGRAMS = {"qnn-exec": [sys.executable, "-m", "qnn_exec"], "python": [sys.executable]}
# These install, build or set up a shell, so they are not run. No other command may be in a page.
SETUP = {"pip", "apt", "make", "export"}
BLOCK = re.compile(r"^ *```(?P<language>\w*)\n(?P<body>.*?)^ *```$", re.DOTALL | re.MULTILINE)


def steps(page):
    """In page order: a code object for each Python block, and a list of arguments for each command."""
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        if block["language"] == "python":
            # The padding makes tracebacks and profiles name the page's own lines.
            yield compile("\n" * text.count("\n", 0, block.start("body")) + block["body"], str(page), "exec")
        elif block["language"] == "sh":
            for words in (shlex.split(line, comments=True) for line in block["body"].splitlines()):
                if words and words[0] not in SETUP:
                    assert words[0] in PROGRAMS, f"{page.name} has a command that no test runs: {words}"
                    yield [*PROGRAMS[words[0]], *words[1:]]
        else:
            assert block["language"] == "text", f"{page.name} has a block that is not python, sh or text"


def run_page(page, folder, status=0):
    """In a folder that has the examples and samples where a clone has them."""
    shutil.copytree(PROJECT / "examples", folder / "examples")
    shutil.copytree(SAMPLES, folder / "tests/samples")
    # torch's exporter talks of its own affairs.
    exports = "onnx.export" in page.read_text("utf-8")
    quiet = {"TORCH_LOGS": "-all", "PYTHONWARNINGS": "ignore::FutureWarning"} if exports else {}
    return run(sys.executable, __file__, page, cwd=folder, env={"PYTHONPATH": HELPERS, **quiet}, status=status)


if __name__ == "__main__":
    names = {"__name__": "__main__"}
    for step in steps(Path(sys.argv[1])):
        if isinstance(step, list):
            subprocess.run(step, check=True)
        else:
            exec(step, names)
