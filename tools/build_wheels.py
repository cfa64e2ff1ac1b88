"""Builds abi3 wheels for Linux and Windows, on Linux, with zig's clang. Warnings are errors.

Each is built in build/wheels/PLATFORM, checked, and put in dist/. The Windows ones need micromamba.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import windows_dlls
import ziglang

PROJECT = Path(__file__).resolve().parent.parent
PACKAGES = ("sharedmem", "qnn_exec")
ZIG = str(Path(ziglang.__file__).with_name("zig"))
# For each platform of a wheel: setuptools' name for it, and zig's.
PLATFORMS = {
    "manylinux_2_27_x86_64": ("linux-x86_64", "x86_64-linux-gnu.2.27"),
    "manylinux_2_27_aarch64": ("linux-aarch64", "aarch64-linux-gnu.2.27"),
    "win_amd64": ("win-amd64", "x86_64-windows-gnu"),
    "win_arm64": ("win-arm64", "aarch64-windows-gnu"),
}


def run(*command: str | Path, **options) -> None:
    if subprocess.run(command, **options).returncode:
        sys.exit(f"failed: {shlex.join(map(str, command))}")


def folder_of(platform: str) -> Path:
    folder = PROJECT / "build" / "wheels" / platform
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def compiler(platform: str) -> list[str]:
    return [ZIG, "cc", "-target", PLATFORMS[platform][1], "-s"]


def numpy_headers(platform: str) -> Path:
    """They state the sizes of the platform's types, so this machine's will not do."""
    site = folder_of(platform) / "numpy"
    if not site.exists():
        choice = ["--platform", platform, "--python-version", "3.11", "--only-binary", ":all:", "--no-compile"]
        run(sys.executable, "-m", "pip", "install", "--quiet", "--target", site, *choice, "numpy")
    return site / "numpy" / "_core" / "include"


def windows_python(platform: str) -> Path:
    """A folder with Python's headers and import library. x64's headers and list of exports serve ARM64 too."""
    python = folder_of(platform) / "python"
    # Not beside python3.dll, which the linker would prefer, whatever its architecture.
    import_library = python / "imports" / "python3.lib"
    if not import_library.exists():
        if not shutil.which("micromamba"):
            sys.exit(
                "micromamba is missing: it fetches the headers of Python for Windows (see docs/guide/installing.md)"
            )
        shutil.rmtree(python, ignore_errors=True)
        choice = ["--platform", "win-64", "--channel", "conda-forge", "--no-deps", "python=3.11"]
        run("micromamba", "create", "--quiet", "--yes", "--prefix", python, *choice)
        names = windows_dlls.exports(python / "python3.dll")
        (python / "python3.def").write_text("\n".join(["LIBRARY python3.dll", "EXPORTS", *sorted(names), ""]))
        machine = "arm64" if platform == "win_arm64" else "i386:x86-64"
        import_library.parent.mkdir()
        run(ZIG, "dlltool", "-m", machine, "-d", python / "python3.def", "-l", import_library)
    return python


def environment(platform: str) -> dict[str, str]:
    compiling, linking = ["-Werror", "-DNDEBUG", "-isystem", str(numpy_headers(platform))], []
    if platform.startswith("win"):
        python = windows_python(platform)
        compiling += [f"-I{python / 'include'}"]
        linking += [f"-L{python / 'imports'}"]
    else:
        # zig has no libgcc_s to link against, and brings an unwinder of its own.
        linking += ["-lunwind"]
    return {
        **os.environ,
        "_PYTHON_HOST_PLATFORM": PLATFORMS[platform][0],
        "CC": shlex.join(compiler(platform)),
        "LDSHARED": shlex.join([sys.executable, str(PROJECT / "tools" / "link.py"), *compiler(platform), "-shared"]),
        "CFLAGS": shlex.join(compiling),
        "LDFLAGS": shlex.join(linking),
    }


def copy_sources(target: Path) -> None:
    """setuptools writes into the tree that it builds, so each platform has its own."""
    shutil.rmtree(target, ignore_errors=True)
    for package in PACKAGES:
        shutil.copytree(PROJECT / package, target / package, ignore=shutil.ignore_patterns("*.so", "*.pyd", "*.pyc"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(PROJECT / name, target)


def build_wheel(platform: str) -> None:
    source, variables, dist = folder_of(platform) / "source", environment(platform), PROJECT / "dist"
    dist.mkdir(exist_ok=True)
    for older in dist.glob(f"*{platform}*.whl"):
        older.unlink()
    copy_sources(source)
    backend = "from setuptools import build_meta; build_meta.build_wheel('dist', {'--global-option': '--quiet'})"
    run(sys.executable, "-c", backend, cwd=source, env=variables)
    (wheel,) = source.glob("dist/*.whl")
    if platform.startswith("win"):
        if faults := windows_dlls.faults_of_wheel(wheel, platform, windows_python(platform) / "python3.dll"):
            sys.exit("\n".join(faults))
        shutil.copy(wheel, dist)
    else:
        # This checks and tags the wheel. With no patcher, it fails if any library would have to be bundled.
        run(sys.executable, "-m", "auditwheel", "repair", "--patcher", "none", "--wheel-dir", dist, wheel)
        if not any(dist.glob(f"*{platform}*.whl")):
            sys.exit(f"auditwheel did not find the wheel to be {platform}")


def build_in_place(platform: str) -> None:
    folders = ["--build-temp", folder_of(platform) / "objects", "--build-lib", folder_of(platform) / "lib"]
    run(sys.executable, "setup.py", "-q", "build_ext", "--inplace", *folders, cwd=PROJECT, env=environment(platform))


def build_test_libraries(platform: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    driver = PROJECT / "tests" / "native" / "windows_rpcmem.c"
    flags = ["-std=c11", "-O2", "-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-shared"]
    variants = {"libcdsprpc": [], "without_alloc2": ["-DWITHOUT_ALLOC2"], "without_to_fd": ["-DWITHOUT_TO_FD"]}
    for name, macros in variants.items():
        run(*compiler(platform), *flags, *macros, driver, "-lntdll", "-o", folder / f"{name}.dll")
    run(
        *compiler(platform),
        *flags,
        driver.with_name("process_prng.c"),
        "-ladvapi32",
        "-o",
        folder / "bcryptprimitives.dll",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=PLATFORMS)
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--in-place", action="store_true", help="only put the C modules beside their sources")
    instead.add_argument("--test-libraries", type=Path, metavar="FOLDER", help="only build the Windows tests' DLLs")
    arguments = parser.parse_args()
    if arguments.in_place:
        build_in_place(arguments.platform)
    elif arguments.test_libraries:
        build_test_libraries(arguments.platform, arguments.test_libraries)
    else:
        build_wheel(arguments.platform)


if __name__ == "__main__":
    main()
