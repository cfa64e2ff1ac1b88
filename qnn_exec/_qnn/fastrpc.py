"""FastRPC, which carries QNN's calls to the DSP: its library's name, and where it looks for the DSP's files."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path

# Every stub asks for the first name, and a distribution's runtime package has only the second.
LINK_NAME, LIBRARY = "libcdsprpc.so", "libcdsprpc.so.1"

_SYSTEM_FOLDERS = ["/usr/lib/rfsa/adsp", "/usr/lib/dsp/cdsp", "/vendor/lib/rfsa/adsp", "/dsp"]
# Debian's, and FastRPC's own default. Each has a conf.d that gives every board's folder.
_BOARD_FILES = (Path("/usr/share/hexagon-dsp"), Path("/usr/share/qcom"))
_BOARD_NAME = Path("/sys/firmware/devicetree/base/model")


@functools.cache
def open_library() -> str:
    """Load FastRPC so that it answers to the name that the stubs ask for, and say how. Raises OSError."""
    if chosen := os.environ.get("SHAREDMEM_LIBCDSPRPC"):
        # First, so that the stubs get the copy that our memory comes from.
        with contextlib.suppress(OSError):
            ctypes.CDLL(chosen)
    with contextlib.suppress(OSError):
        ctypes.CDLL(LINK_NAME)
        return LINK_NAME
    ctypes.CDLL(LIBRARY)
    alias = importlib.util.find_spec("qnn_exec._cdsprpc_alias")
    if alias is None:
        raise OSError(f"there is no {LINK_NAME}, and qnn-sharedmem was built without its stand-in for that name")
    ctypes.CDLL(alias.origin)
    return LIBRARY


def wants_signed_domain() -> bool:
    domain = os.environ.get("QNN_EXEC_PROCESS_DOMAIN", "").strip().lower()
    if domain not in ("", "signed", "unsigned"):
        raise ValueError(f"QNN_EXEC_PROCESS_DOMAIN must be signed or unsigned, not {domain!r}")
    return domain == "signed"


def _path_variable() -> str:
    """The first hides the second whenever it is set, even to nothing."""
    return "DSP_LIBRARY_PATH" if "DSP_LIBRARY_PATH" in os.environ else "ADSP_LIBRARY_PATH"


def put_first_on_path(folders: Iterable[str]) -> None:
    listed = os.environ.get(_path_variable()) or os.environ.get("ADSP_LIBRARY_PATH")
    known = listed.split(";") if listed else _SYSTEM_FOLDERS
    os.environ[_path_variable()] = ";".join(dict.fromkeys([*folders, *known]))


def board_name() -> str:
    try:
        return _BOARD_NAME.read_text("utf-8", "replace").rstrip("\0\n")
    except OSError:
        return os.environ.get("MACHINE_NAME", "")


def _board_folders() -> list[Path]:
    # A board's entry in these YAML files is its name, and on the next line its folder.
    entry = re.compile(rf"""^\s*["']?{re.escape(board_name())}["']?:\s+DSP_LIBRARY_PATH:\s*["']?/?([^\s"']+)""", re.M)
    return [
        base / folder
        for base in _BOARD_FILES
        for file in sorted(base.glob("conf.d/*.y*ml"))
        for folder in entry.findall(file.read_text("utf-8", "replace"))
    ]


def find_dsp_file(name: str) -> Path | None:
    """Where FastRPC would find a file that the DSP asks for."""
    # A shell starts the DSP's process, and is looked for before the path is.
    listed = [] if name.startswith("fastrpc_shell") else os.environ.get(_path_variable(), "").split(";")
    folders = [*filter(None, listed), *map(str, _board_folders()), *_SYSTEM_FOLDERS, "/usr/lib/dsp", "/vendor/dsp"]
    places = (Path(folder, inner, name) for folder in folders for inner in ("cdsp", ""))
    return next((place for place in places if os.path.isfile(place)), None)
