"""Qualcomm's libraries on Linux: which build suits this machine, and how FastRPC is installed."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import platform
import re
from pathlib import Path

SUFFIX = ".so"
# What to install, by a word in the loader's error message.
PACKAGES = {
    "libatomic.so": "Install libatomic (Debian's libatomic1)",
    "libcdsprpc.so": "Install FastRPC's library (Debian's libfastrpc1, in trixie-backports/contrib)",
    "GLIBCXX_": "Install a newer libstdc++ (Debian's libstdc++6)",
    "GLIBC_": "Use a system with a newer glibc (libc6), or an SDK build for this one through QNN_SDK_ROOT",
    "libstdc++.so": "Install libstdc++ (Debian's libstdc++6)",
}
# The wheel, like the SDK's other builds by this compiler, needs this glibc.
_RECENT_GCC, _RECENT_GLIBC = (11,), (2, 34)

# Every stub asks for the first name, and a distribution's runtime package has only the second.
LINK_NAME, LIBRARY = "libcdsprpc.so", "libcdsprpc.so.1"

DSP_FOLDERS = ["/usr/lib/rfsa/adsp", "/usr/lib/dsp/cdsp", "/vendor/lib/rfsa/adsp", "/dsp"]
# Debian's, and FastRPC's own default. Each has a conf.d that gives every board's folder.
_BOARD_FILES = (Path("/usr/share/hexagon-dsp"), Path("/usr/share/qcom"))
_BOARD_NAME = Path("/sys/firmware/devicetree/base/model")


def library_file(name: str) -> str:
    return f"lib{name}.so"


def is_device() -> bool:
    """Whether this machine may have an NPU. On any other, QNN emulates one."""
    return platform.machine() == "aarch64"


def _numbers_in(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def has_recent_glibc() -> bool:
    name, version = platform.libc_ver()
    return name == "glibc" and _numbers_in(version) >= _RECENT_GLIBC


def sdk_folders(sdk: str) -> list[Path]:
    """The SDK's Linux builds for this machine: the newest first, but those too new for this system last."""

    def preference(folder: Path) -> tuple[bool, tuple[int, ...], str]:
        gcc = _numbers_in(folder.name.partition("gcc")[2])
        return gcc < _RECENT_GCC or has_recent_glibc(), gcc, folder.name

    folders = Path(sdk, "lib").glob(f"{platform.machine()}-*")
    return sorted((f for f in folders if re.search("linux|ubuntu", f.name)), key=preference, reverse=True)


def wheel_folders(package: Path) -> list[Path]:
    return [package]


def suits(library: Path) -> bool:
    """Whether a search may choose this library. Here the loader itself refuses one for another processor."""
    return True


def is_emulator(htp_library: str) -> bool:
    return not is_device()


def loader_may_search() -> bool:
    """Whether a library that is in none of our folders may be asked for by its bare name."""
    return True


@functools.cache
def open_fastrpc() -> str:
    """Load FastRPC so that it answers to the name that the stubs ask for, and return the name used. Raises OSError."""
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


def board_name() -> str:
    try:
        return _BOARD_NAME.read_text("utf-8", "replace").rstrip("\0\n")
    except OSError:
        return os.environ.get("MACHINE_NAME", "")


def board_folders() -> list[Path]:
    """The folders that FastRPC's configuration gives for this board's DSP files."""
    import yaml

    folders = []
    for base in _BOARD_FILES:
        for file in sorted(base.glob("conf.d/*.y*ml")):
            # Most files are about other boards, and one that is malformed must not hide the rest.
            with contextlib.suppress(yaml.YAMLError, KeyError, TypeError):
                board = yaml.load(file.read_bytes(), yaml.BaseLoader)["machines"][board_name()]
                folders.append(base / str(board["DSP_LIBRARY_PATH"]).lstrip("/"))
    return folders
