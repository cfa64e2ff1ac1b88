"""Follows docs/guide/deploying.md, with its pip commands: `python install_page.py WHEEL`, in an empty folder.

This Python's environment is the host. A new one is the board, and gets only the files that the page says to copy.
"""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/guide/deploying.md").read_text("utf-8")


def script(heading, wheel):
    """A section's blocks as one shell script, with the wheel that was just built in place of the one it names."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for language, body in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        yield re.sub(r"qnn_sharedmem-\S+?\.whl", wheel, body) if language == "sh" else f"python <<'END'\n{body}END\n"


def follow(blocks, programs, folder):
    quiet = {"PIP_QUIET": "1", "PIP_COMPILE": "0", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    environment = {**os.environ, **quiet, "PATH": str(programs), "QNN_EXEC_CACHE": str(folder / "cache")}
    subprocess.run([shutil.which("bash"), "-ec", "".join(blocks)], env=environment, cwd=folder, check=True)


def lacking(*packages):
    found = f"[name for name in {packages} if importlib.util.find_spec(name)]"
    return f"""python -c "import importlib.util, sys; sys.exit({found} or None)"\n"""


def main(wheel):
    host, board = Path("host").resolve(), Path("board").resolve()
    host.mkdir()
    follow([*script("On the host", wheel), lacking("torch")], Path(sys.executable).parent, host)

    venv.create(board / "venv", with_pip=True)
    for name in ("model.bin", "model.onnx", "x.npy", "expected.npy"):
        shutil.copy(host / name, board)
    *for_a_binary, for_onnx = script("On the board", wheel)
    steps = [*for_a_binary, lacking("onnx", "onnx_ir"), for_onnx, lacking("onnxruntime", "torch")]
    follow(steps, board / "venv/bin", board)
    kept = sorted(path.name for path in board.glob("qnn/onnxruntime_qnn/*.so"))
    assert kept == ["libQnnHtp.so", "libQnnSystem.so"], kept  # A host's wheel has no stub and no skeleton.


if __name__ == "__main__":
    main(sys.argv[1])
