"""Sets up the kernel's test camera behind `sm.Camera`'s back, with system calls of its own."""

import contextlib
import fcntl
import struct
from pathlib import Path

SINGLE_PLANAR, MULTI_PLANAR, CONTIGUOUS = CAMERAS = [f"/dev/video{number}" for number in range(3)]
DRIVER = Path("/sys/bus/platform/drivers/vivid")

_QUERYCTRL, _S_CTRL, _S_FMT, _NEXT_CTRL = 0xC0445624, 0xC008561C, 0xC0D05605, 0x80000000
_controls = {}


def _ioctl(path, request, data):
    with open(path, "r+b", buffering=0) as file:
        return fcntl.ioctl(file, request, data.ljust(request >> 16 & 0x3FFF, b"\0"))


def control(path, name, value):
    number = 0
    with contextlib.suppress(OSError):
        while name not in _controls:
            number, _, found = struct.unpack_from(
                "II32s", _ioctl(path, _QUERYCTRL, struct.pack("I", number | _NEXT_CTRL))
            )
            _controls[found.rstrip(b"\0").decode()] = number
    _ioctl(path, _S_CTRL, struct.pack("Ii", _controls[name], value))


def set_format(path, fourcc, size, pitches):
    if path == MULTI_PLANAR:
        planes = b"".join(struct.pack("II12x", 0, pitch) for pitch in pitches)
        _ioctl(path, _S_FMT, struct.pack("I4xII4sII", 9, *size, fourcc.encode(), 1, 0) + planes)
    else:
        _ioctl(path, _S_FMT, struct.pack("I4xII4sII", 1, *size, fourcc.encode(), 1, *pitches))


def reset(path):
    """Colour bars in BT.601's limited range, with no text over them and no frame lost."""
    set_format(path, "YUYV", (320, 180), [0])
    for name, value in {"Test Pattern": 1, "OSD Text Mode": 2, "Percentage of Dropped Buffers": 0}.items():
        control(path, name, value)
    for name in ("Y'CbCr Encoding", "Quantization", "Colorspace"):
        control(path, name, 2 if name == "Colorspace" else 0)


def show_noise(path):
    """Make every frame differ from the others."""
    control(path, "Test Pattern", 21)


def unplug():
    (DRIVER / "unbind").write_text("vivid.0")


def plug():
    (DRIVER / "bind").write_text("vivid.0")
