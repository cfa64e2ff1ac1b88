"""The calls of Video4Linux that capture needs, the same for single-planar and multi-planar devices."""

import ctypes
import errno
import fcntl
import itertools
import os
import select
import sys
from collections.abc import Iterator
from ctypes import c_char, c_int32, c_long, c_uint8, c_uint16, c_uint32, c_ulong, c_void_p
from typing import Any, NamedTuple

assert sys.platform != "win32"

_CAPTURE, _CAPTURE_MPLANE = 1, 9
_CAP_CAPTURE, _CAP_CAPTURE_MPLANE, _CAP_STREAMING, _CAP_DEVICE_CAPS = 0x1, 0x1000, 0x4000000, 0x80000000
_MEMORY_MMAP = 1
_MAX_PLANES = 8
_FLAG_QUEUED, _FLAG_DONE, _FLAG_ERROR = 0x2, 0x4, 0x40
_FIELD_NONE = 1
_WHOLE_FRAME_FIELDS = (_FIELD_NONE, 2, 3, 4, 8, 9)  # The others put a frame's two fields one after the other.
_SIZE_DISCRETE = 1
_EXTENDED_FIELDS = 0xFEEDCAFE
_QUANTIZATION_FULL, _COLORSPACE_JPEG = 1, 7
_MATRIX_OF_ENCODING = {
    1: "bt601",
    2: "bt709",
    3: "bt601",
    4: "bt709",
    5: "bt601",
    6: "bt2020",
    7: "bt2020",
    8: "smpte240m",
}
_MATRIX_OF_COLORSPACE = {2: "smpte240m", 3: "bt709", 10: "bt2020", 12: "bt709"}


def _struct(name: str, base: type = ctypes.Structure, **fields: Any) -> Any:
    return type(name, (base,), {"_fields_": list(fields.items())})


def _words(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), c_uint32)


# The layouts of linux/videodev2.h.
_Capability = _struct("v4l2_capability", names=c_char * 80, **_words("version all own"), reserved=c_uint32 * 3)
_FormatEntry = _struct(
    "v4l2_fmtdesc", **_words("index type flags"), text=c_char * 32, fourcc=c_uint32, reserved=c_uint32 * 4
)
_SizeEntry = _struct("v4l2_frmsizeenum", **_words("index fourcc type"), numbers=c_uint32 * 6, reserved=c_uint32 * 2)
_SinglePlanar = _struct(
    "v4l2_pix_format",
    **_words("width height fourcc field pitch nbytes colorspace priv flags encoding quantization transfer"),
)
_PlaneFormat = _struct("v4l2_plane_pix_format", **_words("nbytes pitch"), reserved=c_uint16 * 6)
_MultiPlanar = _struct(
    "v4l2_pix_format_mplane",
    **_words("width height fourcc field colorspace"),
    planes=_PlaneFormat * _MAX_PLANES,
    **dict.fromkeys(("count", "flags", "encoding", "quantization", "transfer"), c_uint8),
)
_AnyFormat = _struct("fmt", ctypes.Union, single=_SinglePlanar, multi=_MultiPlanar, raw=c_uint8 * 200, align=c_void_p)
_Format = _struct("v4l2_format", type=c_uint32, fmt=_AnyFormat)
_Parameters = _struct("v4l2_streamparm", **_words("type capability mode seconds frames"), reserved=c_uint8 * 184)
_Request = _struct("v4l2_requestbuffers", **_words("count type memory capabilities flags"))
_Export = _struct("v4l2_exportbuffer", **_words("type index plane flags"), fd=c_int32, reserved=c_uint32 * 11)
_Plane = _struct("v4l2_plane", **_words("used length"), m=c_ulong, start=c_uint32, reserved=c_uint32 * 11)
_Buffer = _struct(
    "v4l2_buffer",
    **_words("index type used flags field"),
    seconds=c_long,
    microseconds=c_long,
    timecode=c_uint32 * 4,
    **_words("sequence memory"),
    planes=ctypes.POINTER(_Plane),
    **_words("length reserved request"),
)

_WRITE, _READ, _BOTH = 1, 2, 3
_QUERYCAP, _ENUM_FMT, _G_FMT, _S_FMT, _REQBUFS, _QUERYBUF = 0, 2, 4, 5, 8, 9
_QBUF, _EXPBUF, _DQBUF, _STREAMON, _STREAMOFF, _G_PARM, _S_PARM, _ENUM_FRAMESIZES = 15, 16, 17, 18, 19, 21, 22, 74

_FAILURES = {
    errno.ENODEV: "the camera was unplugged",
    errno.EBUSY: "the camera is in use",
    errno.EIO: "the camera has failed",
}


class Mode(NamedTuple):
    """What a device captures. `pitches` has an entry for each piece of memory in a buffer."""

    fourcc: str
    size: tuple[int, int]
    pitches: tuple[int, ...]
    matrix: str
    full_range: bool | None  # None is the format's default.
    has_whole_frames: bool


class Filled(NamedTuple):
    """A buffer that the driver has filled. `spans` has where the data starts and ends in each piece of memory."""

    number: int
    spans: list[tuple[int, int]]
    timestamp: float
    sequence: int
    is_damaged: bool


def _text(fourcc: int) -> str:
    return fourcc.to_bytes(4, "little").decode("latin-1")


def _code(fourcc: str) -> int:
    return int.from_bytes(fourcc.encode("latin-1"), "little")


class Device:
    """An open capture device. Only `wait` waits for a frame."""

    def __init__(self, path: str) -> None:
        self.path = path
        # A file object is closed when it is dropped, and after that cannot name another file's descriptor.
        self.file = open(path, "r+b", buffering=0, opener=self._open)  # noqa: SIM115
        try:
            self._type = self._capture_type()
        except BaseException:
            self.file.close()
            raise

    @staticmethod
    def _open(path: str, flags: int) -> int:
        return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY)

    def _call(self, number: int, argument: Any, direction: int = _BOTH) -> Any:
        request = direction << 30 | ctypes.sizeof(argument) << 16 | ord("V") << 8 | number
        while True:
            try:
                fcntl.ioctl(self.file, request, argument)
                return argument
            except InterruptedError:
                continue  # Python retries its other calls after a signal, but not this one.
            except OSError as error:
                raise OSError(error.errno, _FAILURES.get(error.errno or 0, error.strerror), self.path) from None

    def _try(self, number: int, argument: Any, direction: int = _BOTH) -> Any:
        """Return None if the driver lacks the call, or the entry that it asks for."""
        try:
            return self._call(number, argument, direction)
        except OSError as error:
            if error.errno not in (errno.ENOTTY, errno.EINVAL):
                raise
            return None

    def _entries(self, number: int, kind: Any, **fields: int) -> Iterator[Any]:
        entries = (self._try(number, kind(index=index, **fields)) for index in itertools.count())
        return itertools.takewhile(lambda entry: entry is not None, entries)

    def _capture_type(self) -> int:
        found = self._try(_QUERYCAP, _Capability(), _READ)
        if found is None:
            raise ValueError(f"{self.path} is not a V4L2 device")
        can = found.own if found.all & _CAP_DEVICE_CAPS else found.all
        if not (can & (_CAP_CAPTURE | _CAP_CAPTURE_MPLANE) and can & _CAP_STREAMING):
            raise ValueError(f"{self.path} does not capture video: a camera often has several nodes, so try another")
        return _CAPTURE if can & _CAP_CAPTURE else _CAPTURE_MPLANE

    def fourccs(self) -> list[str]:
        return [_text(entry.fourcc) for entry in self._entries(_ENUM_FMT, _FormatEntry, type=self._type)]

    def sizes(self, fourcc: str) -> list[str]:
        """Return, in words, the sizes that the device lists for a format."""
        return [
            ("{0}x{1}" if entry.type == _SIZE_DISCRETE else "{0}x{3} to {1}x{4} in steps of {2}x{5}").format(
                *entry.numbers
            )
            for entry in self._entries(_ENUM_FRAMESIZES, _SizeEntry, fourcc=_code(fourcc))
        ]

    def mode(self) -> Mode:
        return self._mode_of(self._call(_G_FMT, _Format(type=self._type)))

    def set_mode(self, fourcc: str, size: tuple[int, int]) -> Mode:
        """Ask for a mode, and return the one that the driver chose."""
        wanted = _Format(type=self._type)
        picture = wanted.fmt.single if self._type == _CAPTURE else wanted.fmt.multi
        picture.width, picture.height, picture.fourcc, picture.field = *size, _code(fourcc), _FIELD_NONE
        if self._type == _CAPTURE:
            picture.priv = _EXTENDED_FIELDS
        return self._mode_of(self._call(_S_FMT, wanted))

    def _mode_of(self, format: Any) -> Mode:
        if self._type == _CAPTURE:
            picture = format.fmt.single
            pitches = [picture.pitch]
        else:
            picture = format.fmt.multi
            pitches = [plane.pitch for plane in picture.planes[: picture.count]]
        matrix = _MATRIX_OF_ENCODING.get(picture.encoding) or _MATRIX_OF_COLORSPACE.get(picture.colorspace, "bt601")
        full_range = picture.quantization == _QUANTIZATION_FULL
        if not picture.quantization:
            full_range = True if picture.colorspace == _COLORSPACE_JPEG else None
        size, is_whole = (picture.width, picture.height), picture.field in _WHOLE_FRAME_FIELDS
        return Mode(_text(picture.fourcc), size, tuple(pitches), matrix, full_range, is_whole)

    def rate(self, wanted: float | None) -> float | None:
        """Ask for a number of frames a second, if one is given, and return the driver's if it has one."""
        if wanted is not None:
            self._try(_S_PARM, _Parameters(type=self._type, seconds=1000, frames=round(1000 * wanted)))
        found = self._try(_G_PARM, _Parameters(type=self._type))
        return found.frames / found.seconds if found and found.seconds else None

    def allocate(self, count: int) -> int:
        """Have the driver make a ring of about this many buffers, and return their number."""
        return int(self._call(_REQBUFS, _Request(count=count, type=self._type, memory=_MEMORY_MMAP)).count)

    def export(self, number: int, piece: int) -> int:
        """Return a new dma-buf fd for a piece of a buffer."""
        found = self._try(_EXPBUF, _Export(type=self._type, index=number, plane=piece, flags=os.O_RDWR | os.O_CLOEXEC))
        if found is None:
            raise OSError(errno.ENOTSUP, "the camera's driver cannot export its buffers as dma-bufs", self.path)
        return int(found.fd)

    def _buffer(self, number: int = 0) -> Any:
        buffer = _Buffer(index=number, type=self._type, memory=_MEMORY_MMAP)
        if self._type == _CAPTURE_MPLANE:
            buffer.planes, buffer.length = (_Plane * _MAX_PLANES)(), _MAX_PLANES
        return buffer

    def has(self, number: int) -> bool:
        """Return whether a buffer is with the driver, filled or not."""
        return bool(self._call(_QUERYBUF, self._buffer(number)).flags & (_FLAG_QUEUED | _FLAG_DONE))

    def give(self, number: int) -> None:
        self._call(_QBUF, self._buffer(number))

    def take(self) -> Filled | None:
        """Return the oldest filled buffer, or None if there is none yet."""
        try:
            buffer = self._call(_DQBUF, self._buffer())
        except BlockingIOError:
            return None
        spans = [(0, buffer.used)]
        if self._type == _CAPTURE_MPLANE:
            spans = [(plane.start, plane.used) for plane in buffer.planes[: buffer.length]]
        timestamp = buffer.seconds + buffer.microseconds / 1e6
        return Filled(buffer.index, spans, timestamp, buffer.sequence, bool(buffer.flags & _FLAG_ERROR))

    def wait(self, seconds: float) -> None:
        """Wait until there is a filled buffer, the device has failed or stopped, or the time has passed."""
        waiting = select.poll()
        waiting.register(self.file, select.POLLIN)
        waiting.poll(1000 * seconds)

    def start(self) -> None:
        self._call(_STREAMON, c_int32(self._type), _WRITE)

    def stop(self) -> None:
        """Stop, and give up the ring. That frees the camera even if a forked child still has this file."""
        self._call(_STREAMOFF, c_int32(self._type), _WRITE)
        self.allocate(0)
