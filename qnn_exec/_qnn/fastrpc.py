"""FastRPC, which carries QNN's calls to the DSP: its settings, and where it looks for the DSP's files."""

import os
from collections.abc import Iterable

from .._os import qualcomm


def wants_signed_domain() -> bool:
    domain = os.environ.get("QNN_EXEC_PROCESS_DOMAIN", "").strip().lower()
    if domain not in ("", "signed", "unsigned"):
        raise ValueError(f"QNN_EXEC_PROCESS_DOMAIN must be signed or unsigned, not {domain!r}")
    return domain == "signed"


def _path_variable() -> str:
    """Name the variable that FastRPC reads. DSP_LIBRARY_PATH wins whenever it is set, even to nothing."""
    return "DSP_LIBRARY_PATH" if "DSP_LIBRARY_PATH" in os.environ else "ADSP_LIBRARY_PATH"


def put_first_on_path(folders: Iterable[str]) -> None:
    listed = os.environ.get(_path_variable()) or os.environ.get("ADSP_LIBRARY_PATH")
    known = listed.split(";") if listed else qualcomm.DSP_FOLDERS
    os.environ[_path_variable()] = ";".join(dict.fromkeys([*folders, *known]))


def listed_folders() -> list[str]:
    return [folder for folder in os.environ.get(_path_variable(), "").split(";") if folder]
