"""Views of GStreamer's buffers, and a pool of shared memory for it to fill.

PyGObject copies the bytes of a mapped buffer, and cannot change a query, so those calls go through ctypes.
"""

import atexit
import contextlib
import ctypes
import functools
import warnings
from ctypes import c_int, c_size_t, c_uint, c_void_p
from typing import Any

import gi
import numpy as np

from .._memory.buffer import Buffer
from .layout import Picture, colours, lent, plane_in, plane_shapes

gi.require_versions({"Gst": "1.0", "GstAllocators": "1.0", "GstVideo": "1.0"})
from gi.repository import Gst, GstAllocators, GstVideo  # noqa: E402

_FORMATS = {
    **{"I420": "i420", "YV12": "i420", "NV12": "nv12", "NV21": "nv21", "YUY2": "yuyv", "UYVY": "uyvy", "GRAY8": "gray"},
    **{"RGB": "rgb", "BGR": "bgr", "RGBA": "rgba", "RGBx": "rgba", "BGRA": "bgra", "BGRx": "bgra"},
}

# The buffers that offered pools have made, by their fds.
_pooled: dict[int, Buffer] = {}
# Weak references to the sinks that offer a pool.
_sinks: list[Any] = []


class _MapInfo(ctypes.Structure):
    _fields_ = (("memory", c_void_p), ("flags", c_int), ("data", c_void_p), ("size", c_size_t), ("rest", c_void_p * 9))


_Notify = ctypes.CFUNCTYPE(None, c_size_t, c_void_p)
# GStreamer calls this with an fd when it frees that memory, which may be after this module has gone at exit.
_forget = _Notify(_pooled.pop)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_forget))

_library = ctypes.CDLL("libgstreamer-1.0.so.0")
_library.gst_memory_map.argtypes = (c_void_p, ctypes.POINTER(_MapInfo), c_int)
_library.gst_memory_unmap.argtypes = (c_void_p, ctypes.POINTER(_MapInfo))
_library.gst_mini_object_weak_ref.argtypes = (c_void_p, _Notify, c_size_t)
_library.gst_query_add_allocation_pool.argtypes = (c_void_p, c_void_p, c_uint, c_uint, c_uint)
_library.gst_query_add_allocation_param.argtypes = (c_void_p, c_void_p, c_void_p)
_library.gst_query_add_allocation_meta.argtypes = (c_void_p, c_size_t, c_void_p)


def _pointer(wrapper: Any) -> int:
    """Return the address of the C object, which PyGObject gives only as a hash and in a repr."""
    if f" at {hash(wrapper):#x})" not in repr(wrapper):
        raise RuntimeError(f"PyGObject {gi.__version__} does not show where a {type(wrapper).__name__} lies")
    return hash(wrapper)


class _Reading:
    """Has one of a buffer's memories open for reading, and keeps the buffer from its pool, while it lives."""

    def __init__(self, buffer: Any, index: int) -> None:
        self._ends = contextlib.ExitStack()
        self._buffer, memory = buffer, buffer.peek_memory(index)
        if (shared := _shared_behind(memory)) is not None:
            self._ends.enter_context(shared.cpu_access(write=False))
            self.span = shared[memory.offset : memory.offset + memory.size]
            self.address, self.nbytes = self.span.address, self.span.nbytes
            return
        mapped, pointer = _MapInfo(), _pointer(memory)
        if not _library.gst_memory_map(pointer, mapped, int(Gst.MapFlags.READ)):
            raise ValueError("the CPU cannot read this buffer's memory: have the pipeline download it")
        self._ends.callback(_library.gst_memory_unmap, pointer, mapped)
        self.address, self.nbytes = mapped.data, mapped.size

    def __del__(self) -> None:
        self._ends.close()


def _shared_behind(memory: Any) -> Buffer | None:
    if not GstAllocators.is_fd_memory(memory):
        return None
    fd = GstAllocators.fd_memory_get_fd(memory)
    try:
        return _pooled.get(fd) or Buffer.from_fd(fd)
    except ValueError:
        return None  # An ordinary file.


def _video_info(caps: Any) -> Any:
    """Return None unless the caps describe raw video."""
    is_raw = caps is not None and caps.is_fixed() and caps.to_string().startswith("video/x-raw")
    try:
        return GstVideo.VideoInfo.new_from_caps(caps) if is_raw else None
    except TypeError:  # PyGObject's answer to a constructor that fails.
        return None


def picture_of(sample: Any) -> Picture:
    if not isinstance(sample, Gst.Sample):
        ended = ": an appsink gives None when its stream has ended" * (sample is None)
        raise TypeError(f"from_gst takes a Gst.Sample, not {'None' if ended else f'a {type(sample).__name__}'}{ended}")
    buffer, caps = sample.get_buffer(), sample.get_caps()
    if buffer is None or (info := _video_info(caps)) is None:
        raise ValueError(f"the sample holds no raw video: its caps are {caps and caps.to_string()}")
    name, size = info.finfo.name, (info.width, info.height)
    if name not in _FORMATS:
        raise ValueError(f"a Frame cannot hold {name}: have videoconvert make one of {', '.join(_FORMATS)}")
    if info.interlace_mode.value_nick in ("fields", "alternate"):
        raise ValueError("a Frame cannot hold the fields of interlaced video apart: add deinterlace to the pipeline")
    if buffer.get_meta(GstVideo.video_crop_meta_api_get_type()) is not None:
        raise ValueError("the buffer has yet to be cropped: do not offer GstVideoCropMeta to the pipeline")

    format, layout = _FORMATS[name], GstVideo.buffer_get_video_meta(buffer) or info
    places = zip(plane_shapes(format, size), layout.offset, layout.stride, strict=False)
    planes = _planes(buffer, list(places))
    if name == "YV12":
        planes[1:] = planes[:0:-1]
    matrix = info.colorimetry.matrix.value_nick.replace("unknown", "bt601")
    default_range = "0-255" if info.finfo.flags & GstVideo.VideoFormatFlags.RGB else "16-235"
    is_full = info.colorimetry.range.value_nick.replace("unknown", default_range) == "0-255"
    timestamp = None if buffer.pts == Gst.CLOCK_TIME_NONE else buffer.pts / Gst.SECOND
    sequence = None if buffer.offset == Gst.BUFFER_OFFSET_NONE else buffer.offset
    return Picture(planes, format, *colours(format, matrix, is_full), size, timestamp, sequence)


def _planes(buffer: Any, places: list[tuple[tuple[int, int], int, int]]) -> list[np.ndarray]:
    @functools.cache
    def memory(index: int) -> np.ndarray:
        reading = _Reading(buffer, index)
        return lent(reading.address, reading.nbytes, reading)

    planes = []
    for shape, offset, pitch in places:
        is_inside, index, _, skipped = buffer.find_memory(offset, 1)
        if not is_inside:
            raise ValueError(f"a plane starts at {offset}, but the buffer has {buffer.get_size()} bytes")
        planes.append(plane_in(memory(index), shape, skipped, pitch))
    return planes


class _Allocator(Gst.Allocator):  # type: ignore[misc]
    """Gives each memory a region of its own, since a driver that imports an fd writes from its start."""

    __gtype_name__ = "SharedmemAllocator"

    def __init__(self) -> None:
        super().__init__()
        self._of_dma_bufs, self._of_other_fds = GstAllocators.DmaBufAllocator.new(), GstAllocators.FdAllocator.new()

    def do_alloc(self, size: int, params: Any) -> Any:
        nbytes = params.prefix + size + params.padding
        try:
            shared = Buffer(nbytes, params.align + 1, shareable=True)
        except MemoryError as error:
            warnings.warn(f"a pipeline got no buffer: {error}", RuntimeWarning, stacklevel=1)
            return None
        maker = self._of_dma_bufs if shared._lease.is_dma_buf else self._of_other_fds
        flags = GstAllocators.FdMemoryFlags.DONT_CLOSE | GstAllocators.FdMemoryFlags.KEEP_MAPPED
        memory = GstAllocators.FdAllocator.alloc(maker, shared.fd, nbytes, flags)
        memory.resize(params.prefix, size)
        _library.gst_mini_object_weak_ref(_pointer(memory), _forget, shared.fd)
        _pooled[shared._lease.fd] = shared
        return memory


def offer_pool(appsink: Any, padded: bool) -> None:
    pad = appsink.get_static_pad("sink") if isinstance(appsink, Gst.Element) else None
    if pad is None:
        raise TypeError(f"offer_gst_pool takes an appsink, not {appsink!r}")
    pad.add_probe(Gst.PadProbeType.QUERY_DOWNSTREAM | Gst.PadProbeType.PUSH, _answer, _Allocator(), padded)
    _sinks[:] = [*(sink for sink in _sinks if sink() is not None), appsink.weak_ref()]
    if pad.has_current_caps():
        pad.push_event(Gst.Event.new_reconfigure())


@atexit.register
def _stop_pipelines() -> None:
    """Stop the threads that call the allocator, which would crash once Python has gone."""
    for element in filter(None, (sink() for sink in _sinks)):
        while (parent := element.get_parent()) is not None:
            element = parent
        element.set_state(Gst.State.NULL)


def _answer(pad: Any, probe: Any, allocator: _Allocator, padded: bool) -> Any:
    query = probe.get_query()
    if query.type != Gst.QueryType.ALLOCATION:
        return Gst.PadProbeReturn.OK
    caps, pointer = query.parse_allocation()[0], _pointer(query)
    del query  # While Python has a reference to it, it is read-only.
    info = _video_info(caps)
    if info is None or not any(map(caps.get_features(0).contains, ("memory:SystemMemory", "memory:DMABuf"))):
        return Gst.PadProbeReturn.OK

    pool = GstVideo.VideoBufferPool.new()
    config = pool.get_config()
    Gst.BufferPool.config_set_params(config, caps, info.size, 0, 0)
    Gst.BufferPool.config_set_allocator(config, allocator, None)
    pool.set_config(config)
    _library.gst_query_add_allocation_pool(pointer, _pointer(pool), info.size, 0, 0)
    # An element that makes a pool of its own, or configures this one again, takes the allocator from here.
    _library.gst_query_add_allocation_param(pointer, _pointer(allocator), None)
    if padded:
        _library.gst_query_add_allocation_meta(pointer, hash(GstVideo.video_meta_api_get_type()), None)
    return Gst.PadProbeReturn.HANDLED
