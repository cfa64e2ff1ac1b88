"""What a Windows DLL imports and exports. For ARM64, which cannot run here, reading those is the only check."""

import zipfile
from pathlib import Path

import pefile

MACHINES = {"win_amd64": 0x8664, "win_arm64": 0xAA64}
ENTRY_POINTS = {
    "sharedmem/_core.pyd": "PyInit__core",
    "sharedmem/_convert.pyd": "PyInit__convert",
    "qnn_exec/_core.pyd": "PyInit__core",
    "qnn_exec/_sim.pyd": "QnnInterface_getProviders",
    "qnn_exec/_relay.pyd": "QnnInterface_getProviders",
}
# Every Windows since 10 has these. The second is the C runtime that Python itself uses.
SYSTEM_DLLS = ("kernel32.dll", "api-ms-win-crt-")


def _exports(dll: pefile.PE) -> set[str]:
    table = getattr(dll, "DIRECTORY_ENTRY_EXPORT", None)
    return {symbol.name.decode() for symbol in table.symbols if symbol.name} if table else set()


def exports(path: Path) -> set[str]:
    return _exports(pefile.PE(data=path.read_bytes()))


def faults_of_wheel(wheel: Path, platform: str, python3_dll: Path) -> list[str]:
    """Why its modules would not load into every Python of that platform."""
    faults, stable_abi = [], exports(python3_dll)
    with zipfile.ZipFile(wheel) as archive:
        binaries = {name for name in archive.namelist() if name.endswith((".pyd", ".dll", ".so"))}
        if binaries != set(ENTRY_POINTS):
            return [f"{wheel.name} holds {sorted(binaries)}, and should hold {sorted(ENTRY_POINTS)}"]
        for name, entry_point in ENTRY_POINTS.items():
            dll = pefile.PE(data=archive.read(name))
            if dll.FILE_HEADER.Machine != MACHINES[platform]:
                faults.append(f"{name} is not for {platform}")
            if entry_point not in _exports(dll):
                faults.append(f"{name} does not export {entry_point}")
            for imported in getattr(dll, "DIRECTORY_ENTRY_IMPORT", []):
                library = imported.dll.decode().lower()
                if library == "python3.dll":
                    unstable = {symbol.name.decode() for symbol in imported.imports} - stable_abi
                    faults += [f"{name} imports {symbol}, which is not in the stable ABI" for symbol in unstable]
                elif not library.startswith(SYSTEM_DLLS):
                    faults.append(f"{name} needs {library}, which is not part of Windows")
    return faults
