#!/usr/bin/env bash
# Installs the aarch64 wheel, and runs the core tests under qemu-user. That cannot reach a dma-buf heap or a DSP.
# Further arguments go to pytest, in place of the usual folders.
set -euo pipefail
python=$1 work=$PWD/build/aarch64
root=$work/root site=$work/site
shift
[ $# -gt 0 ] || set -- @tests/platforms/core.txt tests/conversion/test_convert_frame.py tests/platforms/aarch64
source tests/platforms/debian.sh
need aarch64-linux-gnu-gcc "gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
need qemu-aarch64-static qemu-user-static

# Debian 13, because its backports have the FastRPC packages.
if [ "$0" -nt "$work/ready" ]; then
    rm -rf "$work"
    use_suite "$work/apt" arm64 deb trixie main
    private_apt apt-get -qq -y install --download-only --no-install-recommends \
        python3 libstdc++6 libatomic1 libbsd0 libyaml-0-2
    for package in "$work"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
    ln -s usr/lib "$root/lib"

    # These stay apart, so that a test can put together a board that lacks any of them.
    use_suite "$work/apt-backports" arm64 deb trixie-backports "contrib non-free-firmware"
    mkdir "$work/packages"
    (cd "$work/packages" && private_apt apt-get -qq download libfastrpc1 libfastrpc-dev \
        hexagon-dsp-binaries-thundercomm-rb3gen2 hexagon-dsp-binaries-radxa-dragon-q6a)
    for package in "$work"/packages/*.deb; do dpkg-deb -x "$package" "$work/packages/$(dpkg-deb -f "$package" Package)"; done

    wheels=(--quiet --upgrade --target "$site" --python-version 3.13 --only-binary :all:)
    for glibc in 2014 _2_28 _2_34; do wheels+=(--platform "manylinux${glibc}_aarch64"); done
    "$python" -m pip install "${wheels[@]}" numpy cffi psutil ml_dtypes safetensors filelock platformdirs tqdm PyYAML pytest
    "$python" -m pip install "${wheels[@]}" --no-deps onnxruntime-qnn==2.7.0
    touch "$work/ready"
fi

rm -rf "$work/lib"
"$python" -m pip install --quiet --no-deps --no-compile --target "$work/lib" \
    --python-version 3.13 --platform manylinux_2_27_aarch64 dist/*manylinux*aarch64.whl

# Python takes this script for its own executable, so the tests' child processes are emulated too.
# A test sets BOARD_ROOT to give one of them another board's files. Bytecode is kept, since compiling it here is slow.
# The processor is like a Snapdragon's. On qemu's default one, importing ml_dtypes can take minutes.
# The CPU is one of a board's: the default has pointer authentication, which qemu computes very slowly.
cat >"$work/python" <<WRAPPER
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="$work/lib:$site" PYTHONSAFEPATH=1
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX="$work/bytecode"
exec qemu-aarch64-static -cpu cortex-a76 -L "\${BOARD_ROOT:-$root}" -0 "$work/python" "$root/usr/bin/python3.13" "\$@"
WRAPPER
chmod +x "$work/python"
"$work/python" -m pytest -q -p no:cacheprovider "$@"
