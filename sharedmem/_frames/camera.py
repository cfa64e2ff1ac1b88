"""A V4L2 camera whose frames stay in the driver's dma-bufs."""

import contextlib
import math
import numbers
import operator
import os
import time
import warnings
from _thread import RLock
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._memory.buffer import Buffer
from .._os import system
from .frame import FORMATS, Frame, check_choice, parsed_size
from .layout import RGB_FORMATS, colours, plane_in, plane_shapes

if TYPE_CHECKING:
    from . import v4l2

# Best first. A code with an M has each plane in a dma-buf of its own.
_FOURCCS = {
    "nv12": ("NV12", "NM12"),
    "nv21": ("NV21", "NM21"),
    "i420": ("YU12", "YM12"),
    "yuyv": ("YUYV",),
    "uyvy": ("UYVY",),
    "rgb": ("RGB3",),
    "bgr": ("BGR3",),
    "rgba": ("AB24", "XB24"),
    "bgra": ("AR24", "XR24"),
    "gray": ("GREY",),
}
_FORMAT_OF = {fourcc: format for format, fourccs in _FOURCCS.items() for fourcc in fourccs}
# A wait is cut into pieces, since a signal that another thread took does not end it.
_LONGEST_WAIT = 0.25


class Camera:
    """Open a V4L2 camera and start it. Iterating over it gives `Frame`s, and leaving a `with` block closes it.

    A frame lies in one of a ring of dma-bufs, which a graph can register. Its buffer goes back to the driver at the
    first `read` after the frame and every view of its planes have gone. So a frame that is kept never changes, and it
    stays valid after `close`. Any thread may read or close. On Windows this raises `NotImplementedError`.

    Args:
        device: The path of a single-planar or multi-planar capture device.
        size: The frames' (width, height). By default it is the device's current one.
        format: One of `Frame`'s. By default it is the device's current one, or else the first that it offers.
        fps: The frames a second. If the driver chooses another rate, there is a `RuntimeWarning`.
        buffers: The size of the ring, which the driver may change. Allow two more than the frames that you keep.
        timeout: The seconds that `read` waits for a frame, or None for no limit.

    Raises:
        ValueError: The device is not a camera, or lacks the format or the size. The message lists those that it has.
        OSError: The device is missing, forbidden or in use, or its driver has no dma-bufs.
    """

    def __init__(
        self,
        device: str | os.PathLike[str] = "/dev/video0",
        size: tuple[int, int] | None = None,
        format: str | None = None,
        *,
        fps: float | None = None,
        buffers: int = 4,
        timeout: float | None = 5.0,
    ) -> None:
        system.require("cameras")
        from . import v4l2

        if format is not None:
            check_choice("format", format, FORMATS)
        size = None if size is None else parsed_size(size)
        if size and not all(0 < side < 2**31 for side in size):
            raise ValueError(f"no camera has a size of {size[0]}x{size[1]}")
        if not 2 <= operator.index(buffers) <= 1024:
            raise ValueError(f"buffers must be from 2 to 1024, not {buffers}")
        _check_positive("fps", fps, 1e6)
        _check_positive("timeout", timeout, math.inf)

        self._timeout, self._lock, self._pid = timeout, RLock(), os.getpid()
        self._ring: list[list[Buffer]] = []
        self._device = v4l2.Device(os.fspath(device))
        try:
            self._mode = _negotiate(self._device, size, format)
            self._start(fps, operator.index(buffers))
        except BaseException:
            self.close()
            raise

    def _start(self, fps: float | None, buffers: int) -> None:
        device, mode = self._device, self._mode
        is_rgb = self.format in RGB_FORMATS
        self._colours = colours(self.format, mode.matrix, is_rgb if mode.full_range is None else mode.full_range)
        self._buffers = device.allocate(buffers)  # First, since this fails if the camera is another's.
        self._fps = device.rate(fps)
        if fps is not None and not math.isclose(self._fps or 0, fps, rel_tol=0.01):
            chosen = f"gives {self._fps:g} frames a second" if self._fps else "has no rate to set"
            warnings.warn(f"fps is {fps:g}, but {device.path} {chosen}", RuntimeWarning, stacklevel=3)
        for number in range(self._buffers):
            self._ring.append([_adopted(device.export(number, piece)) for piece in range(len(mode.pitches))])
            device.give(number)
        device.start()

    @property
    def size(self) -> tuple[int, int]:
        """The frames' (width, height)."""
        return self._mode.size

    @property
    def format(self) -> str:
        """The name of the frames' pixel format."""
        return _FORMAT_OF[self._mode.fourcc]

    @property
    def fps(self) -> float | None:
        """The frames a second that the driver states, or None."""
        return self._fps

    @property
    def buffers(self) -> int:
        """The number of buffers in the ring."""
        return self._buffers

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._device.file.closed

    def read(self) -> Frame:
        """Wait for the next frame, and return it.

        Its `timestamp` is the driver's, usually on the clock of `time.monotonic`. A gap in `sequence` means that
        frames were lost: the driver had no free buffer, or they were damaged.

        Raises:
            BufferError: Frames that are still alive hold every buffer.
            TimeoutError: No frame came in time. The camera can be read again, as it can after Ctrl-C.
            OSError: The camera was unplugged, or has failed.
        """
        if os.getpid() != self._pid:
            raise RuntimeError("a forked child cannot read its parent's camera: open it in the child")
        deadline, damaged = time.monotonic() + (self._timeout or math.inf), 0
        while True:
            with self._lock:
                self._check_open()
                held = self._recycle()
                if filled := self._device.take():
                    if frame := self._frame_of(filled):
                        return frame
                    damaged += 1
            if (left := deadline - time.monotonic()) <= 0:
                causes = f", except for {damaged} that were damaged" * bool(damaged)
                causes += f"; frames that are alive hold {held} of its {self._buffers} buffers" * (held > 1)
                raise TimeoutError(f"{self._device.path} gave no frame in {self._timeout:g} s{causes}")
            if not filled:
                with contextlib.suppress(ValueError):  # Another thread has closed the file.
                    self._device.wait(min(left, _LONGEST_WAIT))

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError("the camera is closed")

    def _recycle(self) -> int:
        """Give the driver each buffer that has no view left, and return how many still have one.

        The driver and the pool are asked, and nothing is recorded, so no interrupt can lose a buffer.
        """
        held = 0
        for number, pieces in enumerate(self._ring):
            if self._device.has(number):
                continue
            if any(piece._lease.references > 1 for piece in pieces):
                held += 1
                continue
            for piece in pieces:
                piece._lease.sync(False, True)
            self._device.give(number)
        if held == self._buffers:
            raise BufferError(
                f"frames that are still alive hold all {held} buffers of {self._device.path}: "
                "drop some and their views, copy what you keep, or open the camera with more buffers="
            )
        return held

    def _frame_of(self, filled: "v4l2.Filled") -> Frame | None:
        """Return None for a frame that is damaged or cut short, whose buffer shows part of an older one."""
        if filled.is_damaged:
            return None
        memories = []
        for piece, (start, end) in zip(self._ring[filled.number], filled.spans, strict=True):
            piece._lease.sync(True, True)
            memories.append(np.asarray(memoryview(piece[start:end])))
        try:
            planes = _planes(memories, self._mode)
        except ValueError:
            return None
        return Frame(
            planes, self.format, *self._colours, size=self.size, timestamp=filled.timestamp, sequence=filled.sequence
        )

    def close(self) -> None:
        """Stop the camera, and free it for others. A thread that is iterating over it comes to the end."""
        if os.getpid() != self._pid:
            self._device.file.close()
            return
        with self._lock:
            try:
                with contextlib.suppress(OSError, ValueError):  # It is unplugged, another's, or closed already.
                    self._device.stop()
            finally:
                self._device.file.close()
                self._ring = []

    def __iter__(self) -> Self:
        self._check_open()
        return self

    def __next__(self) -> Frame:
        try:
            return self.read()
        except ValueError:
            if self.closed:
                raise StopIteration from None
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{self.size[0]}x{self.size[1]} {self.format}"
        return f"<Camera {self._device.path}, {state}>"


def _check_positive(name: str, value: Any, most: float) -> None:
    if value is not None and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, not {value!r}")
    if value is not None and not 0 < float(value) <= most:
        raise ValueError(f"{name} must be above 0{f' and at most {most:g}' * (most < math.inf)}, not {value}")


def _negotiate(device: "v4l2.Device", size: tuple[int, int] | None, format: str | None) -> "v4l2.Mode":
    """Put the device in the mode that was asked for. One that is in it already keeps its pitch and its colours."""
    mode, offered = device.mode(), device.fourccs()
    usable = [fourcc for fourcc in _FORMAT_OF if fourcc in offered]
    fitting = [fourcc for fourcc in usable if format in (None, _FORMAT_OF[fourcc])]
    if not fitting:
        names = ", ".join(dict.fromkeys(repr(_FORMAT_OF[fourcc]) for fourcc in usable)) or "none"
        others = ", ".join(fourcc.strip() for fourcc in offered if fourcc not in usable and fourcc.isascii())
        rest = f" It also has {others}, which a Frame cannot hold." if others else ""
        raise ValueError(f"{device.path} lacks {repr(format) if format else 'raw video'}. Its formats: {names}.{rest}")

    fourcc = mode.fourcc if mode.fourcc in fitting else fitting[0]
    if (fourcc, size or mode.size) != (mode.fourcc, mode.size) or not mode.has_whole_frames:
        mode = device.set_mode(fourcc, size or mode.size)
    if (fourcc, size or mode.size) != (mode.fourcc, mode.size):
        wanted = f"{size[0]}x{size[1]} in " if size else ""
        listed = f" Its sizes: {', '.join(sizes)}." if (sizes := device.sizes(fourcc)) else ""
        raise ValueError(
            f"{device.path} lacks {wanted}{_FORMAT_OF[fourcc]!r}, and offers "
            f"{mode.size[0]}x{mode.size[1]} in {_FORMAT_OF.get(mode.fourcc, mode.fourcc)!r} instead.{listed}"
        )
    if not mode.has_whole_frames:
        raise ValueError(f"{device.path} gives the two fields of interlaced video apart, which a Frame cannot hold")
    return mode


def _adopted(fd: int) -> Buffer:
    try:
        return Buffer.from_fd(fd)
    finally:
        os.close(fd)


def _planes(memories: list[np.ndarray], mode: "v4l2.Mode") -> list[np.ndarray]:
    format = _FORMAT_OF[mode.fourcc]
    shapes = plane_shapes(format, mode.size)
    if len(memories) > 1:
        pieces = zip(memories, shapes, mode.pitches, strict=True)
        return [plane_in(memory, shape, 0, pitch) for memory, shape, pitch in pieces]
    # The planes follow each other, and the pitch of i420's chroma is half that of its Y.
    planes, offset = [], 0
    for index, shape in enumerate(shapes):
        pitch = mode.pitches[0] // 2 if index and format == "i420" else mode.pitches[0]
        planes.append(plane_in(memories[0], shape, offset, pitch))
        offset += shape[0] * pitch
    return planes
