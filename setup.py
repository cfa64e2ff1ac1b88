"""The C parts. Everything else is in pyproject.toml. docs/guide/installing.md says which compiler each system uses."""

import os
import shlex
import sys
import sysconfig
from glob import glob
from pathlib import Path

import cffi
import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# In a cross build, this follows _PYTHON_HOST_PLATFORM.
PLATFORM = sysconfig.get_platform()
FOR_WINDOWS = PLATFORM.startswith("win")
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

FLAGS = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter"]
if FOR_WINDOWS:
    # Python's headers work out MS_WIN64 only for Microsoft's compiler.
    FLAGS += ["-DMS_WIN64=", "-DWIN32_LEAN_AND_MEAN", "-D_CRT_SECURE_NO_WARNINGS"]
else:
    FLAGS += ["-fvisibility=hidden"]
# A free-threaded Python has no stable ABI.
FLAGS += ["-DPy_GIL_DISABLED=1"] if FREE_THREADED else ["-DPy_LIMITED_API=0x030B0000"]

ZIG_TARGETS = {"win-amd64": "x86_64-windows-gnu", "win-arm64": "aarch64-windows-gnu"}


def sources(*patterns: str) -> list[str]:
    """A file with a system's name in its own is for that system alone."""
    other_system = "linux" if FOR_WINDOWS else "windows"
    found = (Path(name) for pattern in patterns for name in glob(pattern))
    return sorted(path.as_posix() for path in found if other_system not in path.name)


def extension(name: str, files: list[str], *flags: str, libraries: tuple[str, ...] = ("dl", "pthread")) -> Extension:
    return Extension(
        name,
        files,
        depends=sorted(glob("*/_native/**/*.h", recursive=True)),
        py_limited_api=not FREE_THREADED,
        extra_compile_args=[*FLAGS, "-isystem", numpy.get_include(), *flags],
        libraries=list(libraries),
    )


def extensions() -> list[Extension]:
    kernels = sources("sharedmem/_native/convert/*.c")
    relay, alias = "qnn_exec/_native/relay.c", "qnn_exec/_native/cdsprpc_alias.c"
    everywhere = [
        extension("sharedmem._core", [file for file in sources("sharedmem/_native/*/*.c") if file not in kernels]),
        # A fused multiply-add would round differently from numpy, and from one processor to another.
        extension("sharedmem._convert", kernels, "-O3", "-ffp-contract=off", "-fno-math-errno", libraries=("m",)),
        extension("qnn_exec._core", [file for file in sources("qnn_exec/_native/*.c") if file not in (relay, alias)]),
        # QNN backend libraries, not modules: this is the plainest way to have them built and shipped.
        extension("qnn_exec._sim", sources("qnn_exec/_native/sim/*.c")),
        extension("qnn_exec._relay", [relay]),
    ]
    # Unlike a dependency, a filter needs no such library on the machine that builds it.
    on_linux = Extension(
        "qnn_exec._cdsprpc_alias",
        [alias],
        py_limited_api=not FREE_THREADED,
        extra_link_args=["-Wl,-soname,libcdsprpc.so", "-Wl,--filter=libcdsprpc.so.1"],
    )
    return everywhere if FOR_WINDOWS else [*everywhere, on_linux]


def words_of(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, "").replace("\\", "/"))


def windows_compiler() -> list[str]:
    if chosen := words_of("CC"):
        return chosen
    if PLATFORM not in ZIG_TARGETS:
        sys.exit(f"qnn-sharedmem needs a 64-bit Python, and this one is for {PLATFORM}")
    return [sys.executable, "-m", "ziglang", "cc", "-target", ZIG_TARGETS[PLATFORM], "-s"]


class BuildForWindows(build_ext):
    """Calls zig's clang, or CC. setuptools would call cl.exe, which lacks the builtins and attributes of our C."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".pyd"

    def build_extension(self, ext: Extension) -> None:
        # The linker leaves other files beside its output.
        built, target = Path(self.build_temp, f"{ext.name}.pyd"), Path(self.get_ext_fullpath(ext.name))
        for folder in (built.parent, target.parent):
            folder.mkdir(parents=True, exist_ok=True)
        python = f"python3{sys.version_info.minor}t" if FREE_THREADED else "python3"
        command = [*windows_compiler(), "-shared", "-o", str(built), *words_of("CFLAGS"), *ext.extra_compile_args]
        command += [f"-I{folder}" for folder in self.include_dirs if os.path.isdir(folder)]
        command += [*ext.sources, *words_of("LDFLAGS")]
        command += [f"-L{folder}" for folder in self.library_dirs if os.path.isdir(folder)]
        self.spawn([*command, f"-l{python}"])
        built.replace(target)


# Parsing the declarations at run time would take longer than loading a model.
declarations = cffi.FFI()
declarations.cdef(Path("qnn_exec/_native/declarations.cdef").read_text())
declarations.set_source("qnn_exec._declarations", None)
declarations.emit_python_code("qnn_exec/_declarations.py")

setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildForWindows} if FOR_WINDOWS else {},
    options={} if FREE_THREADED else {"bdist_wheel": {"py_limited_api": "cp311"}},
)
