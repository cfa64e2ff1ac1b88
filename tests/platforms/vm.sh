#!/usr/bin/env bash
# Runs tests on a real dma-buf heap and Qualcomm's real libcdsprpc, in a VM that sees this machine's files read-only.
# Further arguments go to pytest, in place of the whole set.
set -euo pipefail
python=$1 project=$PWD work=$PWD/build/vm
shift
source tests/platforms/debian.sh
need qemu-system-x86_64 qemu-system-x86
need busybox busybox-static
need autoreconf "autoconf, automake and libtool"
modules=(netfs 9pnet 9pnet_virtio 9p)
modules+=(mc videodev videobuf2-{common,memops,v4l2,vmalloc,dma-contig} v4l2-{dv-timings,tpg} rc-core cec vivid)
# The kernel's test camera, three times: single-planar, multi-planar, and with contiguous memory. Inputs: webcam and HDMI.
cameras="n_devs=3 node_types=1,1,1 multiplanar=1,2,1 allocators=0,0,1 num_inputs=2,2,2 input_types=12,12,12"

unpack_kernel() {
    # Debian 12's own kernel has no dma-buf heap.
    use_suite "$work/apt-kernel" amd64 deb bookworm-backports main
    package=$(private_apt apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2}')
    (cd "$apt_root" && private_apt apt-get -qq download "$package")
    rm -rf "$work/kernel" && mkdir "$work/kernel"
    patterns=("${modules[@]/#/*/}")
    dpkg-deb --fsys-tarfile "$apt_root/$package"_*.deb |
        tar -x -C "$work/kernel" --wildcards --transform 's|.*/||' '*/vmlinuz-*' "${patterns[@]/%/.ko*}"
    find "$work/kernel" -name '*.xz' -exec xz -d {} +
    mv "$work"/kernel/vmlinuz-* "$work/vmlinuz"
}

unpack_lavapipe() {
    # Debian 12's own cannot import a dma-buf.
    use_suite "$work/apt-kernel" amd64 deb bookworm-backports main
    (cd "$apt_root" && rm -f mesa-*.deb && private_apt apt-get -qq download mesa-vulkan-drivers)
    dpkg-deb --fsys-tarfile "$apt_root"/mesa-*.deb | tar -x -C "$work/lib" --wildcards --transform 's|.*/||' '*lvp*'
}

build_libcdsprpc() {
    use_suite "$work/apt-fastrpc" amd64 deb-src trixie-backports contrib
    (cd "$apt_root" && private_apt apt-get -qq source --download-only fastrpc)
    rm -rf "$work/fastrpc" && mkdir -p "$work/fastrpc" "$work/lib"
    tar -xf "$apt_root"/fastrpc_*.orig.tar.?z -C "$work/fastrpc" --strip-components=1
    (cd "$work/fastrpc" && unset CFLAGS && autoreconf -fi && ./configure && make -j2 -C src libcdsprpc.la) \
        >"$work/fastrpc.log" 2>&1 || { tail -n 30 "$work/fastrpc.log" >&2; exit 1; }
    cp -L "$work/fastrpc/src/.libs/libcdsprpc.so" "$work/lib/libcdsprpc.so.1"
}

mkdir -p "$work"
[ -f "$work/vmlinuz" ] && [ -f "$work/kernel/${modules[-1]}.ko" ] || unpack_kernel
[ -f "$work/lib/libcdsprpc.so.1" ] || build_libcdsprpc
[ -f "$work/lib/lvp_icd.json" ] || unpack_lavapipe
# The guest would take minutes to load every plugin.
mkdir -p "$work/plugins"
ln -sf /usr/lib/x86_64-linux-gnu/gstreamer-1.0/libgst{coreelements,app,video4linux2}.so "$work/plugins/"

cat >"$work/guest.sh" <<GUEST
set -e
cd "$project"
export PATH=/usr/bin:/bin HOME=/run TMPDIR=/run LD_LIBRARY_PATH="$work/lib" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
export VK_ICD_FILENAMES="$work/lib/lvp_icd.json" GST_PLUGIN_SYSTEM_PATH="$work/plugins" GST_REGISTRY_FORK=no
echo "kernel \$(uname -r), $(basename "$work"/apt-fastrpc/fastrpc_*.dsc .dsc)"
pytest() { "$python" -m pytest -q --color=no -p no:cacheprovider "\$@"; }
GUEST
if [ $# -gt 0 ]; then
    echo "pytest ${*@Q}"
else
    echo "(export SHAREDMEM_PROVIDER=dma_heap; pytest @tests/platforms/core.txt)"
    echo "pytest @tests/platforms/core.txt tests/platforms/vm"
fi >>"$work/guest.sh"

rm -rf "$work/initramfs" && mkdir -p "$work"/initramfs/{bin,host}
cp "$(command -v busybox)" "$work/initramfs/bin/"
for module in "${modules[@]}"; do cp "$work/kernel/$module.ko" "$work/initramfs/"; done
cat >"$work/initramfs/init" <<INIT
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in ${modules[*]}; do insmod /\$module.ko \$([ \$module = vivid ] && echo $cameras); done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mount -t tmpfs run /host/run
mkdir -p /host/dev/shm && mount -t tmpfs shm /host/dev/shm
chroot /host /bin/sh "$work/guest.sh"
echo "guest status \$?"
poweroff -f
INIT
chmod +x "$work/initramfs/init"
(cd "$work/initramfs" && find . | busybox cpio -o -H newc 2>/dev/null) >"$work/initramfs.cpio"

# The guest cannot write bytecode, and is slow to compile it.
"$python" -m compileall -q sharedmem qnn_exec
timeout 900 qemu-system-x86_64 -accel tcg -cpu max -m 2048 -nic none -display none -serial stdio -no-reboot \
    -kernel "$work/vmlinuz" -initrd "$work/initramfs.cpio" -append "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off" \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null |
    tr -d '\r' | tee "$work/console.log"
grep -qx 'guest status 0' "$work/console.log"
