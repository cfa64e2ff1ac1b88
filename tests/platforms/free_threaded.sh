#!/usr/bin/env bash
# Builds the sdist for conda-forge's free-threaded Python 3.14, and runs the demo and tests/platforms/free_threaded there.
set -euo pipefail
python=$1 project=$PWD prefix=$PWD/build/free-threaded
command -v micromamba >/dev/null || { echo "micromamba is missing (see docs/internals/testing.md)" >&2; exit 1; }

[ -x "$prefix/bin/pip" ] || micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge python-freethreading=3.14 pip
"$prefix/bin/pip" uninstall --quiet --yes qnn-sharedmem 2>/dev/null
# safetensors would otherwise be built from source, which takes Rust.
"$prefix/bin/pip" install --quiet --no-compile --only-binary safetensors dist/*.tar.gz pytest

# onnxruntime-qnn has no wheel for this Python, but its libraries are not tied to any.
QNN_SDK_ROOT=$("$python" -c "from importlib.util import find_spec; print(*find_spec('onnxruntime_qnn').submodule_search_locations)")
export QNN_SDK_ROOT PYTHONSAFEPATH=1
QNN_EXEC_CACHE_LIMIT=0 "$prefix/bin/qnn-exec" demo
"$prefix/bin/pytest" -q -p no:cacheprovider "$project"/tests/{platforms/free_threaded,memory/test_pool.py,interop/test_views.py,profiler/test_line_times.py}
