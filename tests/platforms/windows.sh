#!/usr/bin/env bash
# Installs the win_amd64 wheel into a real Windows CPython, and runs the tests under Wine. Wine is not Windows.
# Further arguments go to pytest.
set -euo pipefail
python=$1 work=$PWD/build/windows cache=$PWD/build/windows/downloads
shift
source tests/platforms/debian.sh
need wine "wine and wine64"
command -v micromamba >/dev/null || { echo "micromamba is missing: it fetches Python for Windows" >&2; exit 1; }

install=("$python" -m pip install --quiet --upgrade --no-compile --python-version 3.11 --platform win_amd64 --only-binary :all:)
if [ "$0" -nt "$cache/ready" ]; then
    rm -rf "$cache"
    mkdir -p "$cache"
    micromamba create --quiet --yes --prefix "$cache/python" --platform win-64 --channel conda-forge python=3.11 >/dev/null
    # pip reads markers as for Linux. So colorama is named, and torch comes without its dependencies, which are too.
    "${install[@]}" --target "$cache/site-packages" numpy cffi psutil ml_dtypes safetensors filelock platformdirs tqdm \
        flatbuffers onnx onnx-ir onnxscript onnxruntime-qnn==2.7.0 pytest colorama griffelib hypothesis anyio jax apache-tvm-ffi \
        pydlpack pyarrow pillow opencv-python-headless fsspec jinja2 networkx setuptools sympy
    "${install[@]}" --target "$cache/site-packages" --no-deps torch==2.13.0
    touch "$cache/ready"
fi
rm -rf "$work/site"
"${install[@]}" --target "$work/site" --no-deps dist/*win_amd64.whl
"$python" tools/build_wheels.py win_amd64 --test-libraries "$work/libraries"

export WINEPREFIX=$work/prefix WINEDEBUG=-all KMP_AFFINITY=disabled
# With Wine's own C runtime, numpy aborts and onnxruntime crashes.
runtime=ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,concrt140
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=d;$runtime=n,b"
export WINEPATH="Z:$cache/python/Library/bin" WINDOWS_TEST_LIBRARIES="Z:$work/libraries"
export PYTHONSAFEPATH=1 PYTHONPYCACHEPREFIX="Z:$cache/bytecode"
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
mkdir -p "$cache/python/Lib/site-packages"
printf 'Z:%s\n' "$work/site" "$cache/site-packages" >"$cache/python/Lib/site-packages/tested.pth"

# Wine's services start here, or they would hold the pipe below open. The trap ends this prefix's processes only.
mkdir -p "$WINEPREFIX"
trap 'wineserver --kill' EXIT
wineserver --persistent >/dev/null 2>&1
wine cmd /c exit >/dev/null 2>&1
cp "$work/libraries/bcryptprimitives.dll" "$WINEPREFIX/drive_c/windows/system32/"

# Python dies at its start if Wine gives it a file for output, so it gets a pipe.
timeout 2700 wine "$cache/python/python.exe" -m pytest -q -rfEs -p no:cacheprovider "$@" 2>&1 </dev/null | cat
