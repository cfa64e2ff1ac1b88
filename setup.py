"""The C parts. Everything else is in pyproject.toml."""

from glob import glob
from pathlib import Path

import cffi
import numpy
from setuptools import Extension, setup

FLAGS = ["-std=c11", "-O2", "-fvisibility=hidden", "-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter"]
SIM_SOURCE, RELAY_SOURCE = "qnn_exec/_native/sim.c", "qnn_exec/_native/relay.c"
ALIAS_SOURCE = "qnn_exec/_native/cdsprpc_alias.c"
CONVERT_FOLDER = "sharedmem/_native/convert/"


def native_files(package: str, suffix: str) -> list[str]:
    return glob(f"{package}/_native/**/*.{suffix}", recursive=True)


def extension(name: str, sources: list[str]) -> Extension:
    return Extension(
        name,
        sorted(sources),
        depends=sorted(native_files(name.partition(".")[0], "h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=[*FLAGS, "-isystem", numpy.get_include()],
        libraries=["dl", "pthread"],
    )


def convert_extension() -> Extension:
    kernels = extension("sharedmem._convert", glob(f"{CONVERT_FOLDER}*.c"))
    kernels.depends = sorted(glob(f"{CONVERT_FOLDER}*.h"))
    # A fused multiply-add would round differently from numpy, and from one processor to another.
    kernels.extra_compile_args += ["-O3", "-ffp-contract=off", "-fno-math-errno"]
    kernels.libraries = ["m"]
    return kernels


# Parsing the declarations at run time would take longer than loading a model.
declarations = cffi.FFI()
declarations.cdef(Path("qnn_exec/_native/declarations.cdef").read_text())
declarations.set_source("qnn_exec._declarations", None)
declarations.emit_python_code("qnn_exec/_declarations.py")

setup(
    ext_modules=[
        extension(
            "sharedmem._core", [source for source in native_files("sharedmem", "c") if CONVERT_FOLDER not in source]
        ),
        convert_extension(),
        extension(
            "qnn_exec._core",
            [
                source
                for source in native_files("qnn_exec", "c")
                if source not in (SIM_SOURCE, RELAY_SOURCE, ALIAS_SOURCE)
            ],
        ),
        # QNN backend libraries, not modules: this is the plainest way to have them built and shipped.
        extension("qnn_exec._sim", [SIM_SOURCE]),
        extension("qnn_exec._relay", [RELAY_SOURCE]),
        # Unlike a dependency, a filter needs no such library on the machine that builds it.
        Extension(
            "qnn_exec._cdsprpc_alias",
            [ALIAS_SOURCE],
            py_limited_api=True,
            extra_link_args=["-Wl,-soname,libcdsprpc.so", "-Wl,--filter=libcdsprpc.so.1"],
        ),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
