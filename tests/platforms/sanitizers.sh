#!/usr/bin/env bash
# Builds all the C of both packages under ASan and UBSan, and runs the tests that drive it from Python.
set -euo pipefail
python=$1 work=$PWD/build/sanitizers
sanitize="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"

rm -rf "$work"
CFLAGS="-Werror -g $sanitize" LDFLAGS=$sanitize "$python" setup.py -q build --build-lib "$work/lib" --build-temp "$work/objects"
"$python" -m compileall -q "$work/lib"

# ASan must see libstdc++ at start-up, or QNN's first C++ exception aborts.
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
export LD_PRELOAD PYTHONPATH=$work/lib PYTHONSAFEPATH=1 PYTHONMALLOC=malloc
# Python never frees all that it has, and the other libraries' habits are not ours to judge.
export ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:allocator_may_return_null=1

# gcc 12's sanitizers cannot cope with the address randomization of new kernels. Tests of flat memory use are
# left out, because ASan holds freed memory back.
setarch "$(uname -m)" -R "$python" -m pytest -q -p no:cacheprovider --capture=sys -k "not flat and not leak and not million and not chromium" \
    tests/platforms/sanitized @tests/platforms/core.txt tests/conversion/test_convert_frame.py tests/interop/test_dlpack.py \
    tests/memory/test_{debug,pool_model,pinned_reuse}.py tests/profiler/test_{libraries,interrupted_blocks,profile}.py \
    tests/backends/test_{registration,sim}.py tests/run/test_{run,fast_path,parts,state,locks,interrupts,lifetimes}.py
