#!/usr/bin/env bash
# Cross-builds for aarch64, and runs the core tests under qemu-user. That cannot reach a dma-buf heap or a DSP.
set -euo pipefail
python=$1 work=$PWD/build/aarch64
root=$work/root site=$work/site
source tests/machines/debian.sh
need aarch64-linux-gnu-gcc "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
need qemu-aarch64-static qemu-user-static

if [ ! -f "$work/ready" ]; then
    use_suite "$work/apt" arm64 deb bookworm main
    private_apt apt-get -qq -y install --download-only --no-install-recommends python3 libpython3-dev libstdc++6 libatomic1
    for package in "$work"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
    wheels=(--quiet --upgrade --target "$site" --python-version 3.11 --only-binary :all:)
    for glibc in 2014 _2_28 _2_34; do wheels+=(--platform "manylinux${glibc}_aarch64"); done
    "$python" -m pip install "${wheels[@]}" numpy cffi psutil ml_dtypes pytest
    "$python" -m pip install "${wheels[@]}" --no-deps onnxruntime-qnn==2.7.0
    touch "$work/ready"
fi

rm -rf "$work/lib" "$work/objects"
CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" \
    CFLAGS="-Werror -I$root/usr/include/python3.11 -idirafter $root/usr/include -isystem $site/numpy/_core/include" \
    "$python" setup.py -q build --build-lib "$work/lib" --build-temp "$work/objects"

# Python takes this script for its own executable, so the tests' child processes are emulated too.
cat >"$work/python" <<WRAPPER
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="$work/lib:$site" PYTHONSAFEPATH=1
exec qemu-aarch64-static -L "$root" -0 "$work/python" "$root/usr/bin/python3.11" "\$@"
WRAPPER
chmod +x "$work/python"
"$work/python" -m pytest -q -p no:cacheprovider tests/core tests/aarch64
