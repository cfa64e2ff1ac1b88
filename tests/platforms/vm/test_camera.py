"""Runs only in the VM of `make test-vm`, on the kernel's test camera."""

import errno
import itertools
import os
import signal
import threading
import time

import manual
import numpy as np
import psutil
import pytest
import vivid
from graphs import SimCounts, luma_reader
from pictures import BARS, assert_bars
from support import PROJECT, address
from vivid import CAMERAS, MULTI_PLANAR, SINGLE_PLANAR

import qnn_exec as qe
import sharedmem as sm
from sharedmem import runtime

SMALL = (320, 180)


@pytest.fixture(autouse=True)
def colour_bars():
    for path in CAMERAS:
        vivid.reset(path)


def opened(path=SINGLE_PLANAR, format="nv12", **options):
    return sm.Camera(path, SMALL, format, **{"fps": 30, "timeout": 60, **options})


def soon(function, *arguments):
    timer = threading.Timer(0.3, function, arguments)
    timer.start()
    return timer


def stalled(**options):
    vivid.control(SINGLE_PLANAR, "Percentage of Dropped Buffers", 100)
    return opened(**options)


@pytest.mark.parametrize("path", CAMERAS)
def test_every_format_shows_the_bars_in_dma_bufs(path):
    for format in ("nv12", "nv21", "i420", "yuyv", "uyvy", "rgb", "bgr", "rgba", "bgra", "gray"):
        with opened(path, format) as camera:
            frame = camera.read()
        assert (frame.size, frame.format) == (camera.size, camera.format) == (SMALL, format)
        assert all(map(runtime.is_dma_buf, frame.planes))
        if format == "gray":
            assert (np.diff(frame.planes[0][-1, 20::40].astype(int)) < 0).all()
        else:
            assert_bars(frame, BARS)


def test_full_hd():
    with sm.Camera(MULTI_PLANAR, size=(1920, 1080), format="nv12", timeout=60) as camera:
        assert_bars(next(camera), BARS)


@pytest.mark.parametrize(
    ("path", "fourcc", "asked", "pitches"),
    [
        (SINGLE_PLANAR, "NV12", [384], [384, 384]),
        (SINGLE_PLANAR, "YU12", [384], [384, 192, 192]),
        (vivid.CONTIGUOUS, "YUYV", [768], [768]),
        (MULTI_PLANAR, "NM12", [384, 512], [384, 512]),
        (MULTI_PLANAR, "YM12", [384, 256, 192], [384, 256, 192]),
    ],
)
def test_padded_rows_and_planes_in_separate_dma_bufs(path, fourcc, asked, pitches):
    vivid.set_format(path, fourcc, SMALL, asked)
    with sm.Camera(path, timeout=60) as camera:
        frame = camera.read()
    assert [plane.strides[0] for plane in frame.planes] == pitches
    assert len({sm.locate(plane).fd for plane in frame.planes}) == len(asked)
    assert_bars(frame, BARS)


@pytest.mark.parametrize("path", [SINGLE_PLANAR, MULTI_PLANAR])
@pytest.mark.parametrize(
    ("controls", "colours"),
    [
        ({}, ("bt601", False)),
        ({"Y'CbCr Encoding": 2, "Quantization": 1}, ("bt709", True)),
        ({"Colorspace": 1}, ("bt709", False)),
    ],
)
def test_a_frame_has_the_drivers_colours(path, controls, colours):
    for name, value in controls.items():
        vivid.control(path, name, value)
    with opened(path) as camera:
        frame = camera.read()
    assert (frame.matrix, frame.full_range) == colours
    assert_bars(frame, BARS)


def test_colours_and_rates_that_cannot_be_had_warn():
    with pytest.warns(RuntimeWarning, match="fps is 7, but /dev/video0 gives") as caught, opened(fps=7) as camera:
        assert camera.fps in (5, 10) and caught[0].filename == __file__
    vivid.control(SINGLE_PLANAR, "Y'CbCr Encoding", 6)
    with pytest.warns(RuntimeWarning, match="matrix is bt2020") as caught, opened():
        assert caught[0].filename == __file__


def test_timestamps_and_sequence_numbers():
    before = time.monotonic()
    with opened() as camera:
        stamps = [(frame.sequence, frame.timestamp) for frame in itertools.islice(camera, 10)]
    # vivid counts by the kernel's tick, so on a busy machine it may give two frames one number.
    counted, waited = np.diff(stamps, axis=0).T
    assert counted.min() >= 0 and counted.sum() >= 5 and waited.min() > 0
    assert before < stamps[0][1] and stamps[-1][1] < time.monotonic() + 1


@pytest.mark.parametrize("path", CAMERAS)
def test_what_is_kept_never_changes_and_outlives_the_camera(path, live):
    vivid.show_noise(path)
    fds = psutil.Process().num_fds()
    with opened(path, buffers=7) as camera:
        kept = [
            camera.read().planes[0],
            camera.read().planes[1][5:, ::2],
            memoryview(camera.read().planes[0]),
            np.from_dlpack(camera.read().planes[0]),
            (lambda frame: sm.Buffer.from_address(address(frame.planes[0])))(camera.read()),
        ]
        copies = list(map(bytes, kept))
        later = [(address(frame.planes[0]), bytes(frame.planes[0])) for frame in itertools.islice(camera, 10)]
    assert [len(set(column)) for column in zip(*later, strict=True)] == [2, 10]
    with opened(path) as camera:
        assert len([frame.sequence for frame in itertools.islice(camera, 6)]) == 6
    assert list(map(bytes, kept)) == copies
    del kept
    assert (live(), psutil.Process().num_fds()) == (0, fds)


def test_the_caches_are_synced_when_a_frame_comes_and_when_it_goes():
    # Only a real ioctl can notice that an fd is no longer a dma-buf.
    with opened() as camera, open(os.memfd_create("not a dma-buf")) as impostor:
        os.dup2(impostor.fileno(), camera._ring[0][0].fd)
        with pytest.raises(OSError, match="ioctl"):
            camera.read()
    with opened() as camera, open(os.memfd_create("not a dma-buf")) as impostor:
        os.dup2(impostor.fileno(), sm.locate(camera.read().planes[0]).fd)
        with pytest.raises(OSError, match="ioctl"):
            camera.read()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_camera_that_is_dropped_is_free_again():
    frame = opened().read()
    with opened(format="yuyv") as camera:
        assert_bars(camera.read(), BARS)
    assert_bars(frame, BARS)


def test_holding_every_frame_is_an_error_until_one_is_dropped():
    with opened(timeout=None) as camera:
        frames = [camera.read() for _ in range(camera.buffers)]
        with pytest.raises(BufferError, match="hold all 4 buffers of /dev/video0"):
            camera.read()
        freed = address(frames.pop(1).planes[0])
        assert address(camera.read().planes[0]) == freed


def test_what_the_camera_lacks_is_listed():
    with pytest.raises(ValueError, match=r"lacks 322x200 in 'nv12', and offers .* Its sizes: 320x180, 640x360, "):
        sm.Camera(SINGLE_PLANAR, (322, 200), "nv12")


def test_a_format_that_the_camera_lacks(monkeypatch):
    # vivid has them all, so it is made to list only those of a webcam.
    monkeypatch.setattr("sharedmem._frames.v4l2.Device.fourccs", lambda device: ["MJPG", "YUYV", "GREY"])
    with pytest.raises(ValueError, match="lacks 'nv12'. Its formats: 'yuyv', 'gray'. It also has MJPG,"):
        opened()


def test_a_format_that_no_frame_holds_is_replaced():
    vivid.set_format(SINGLE_PLANAR, "RGBP", SMALL, [0])
    with sm.Camera() as camera:
        assert repr(camera) == "<Camera /dev/video0, 320x180 nv12>"


def test_a_camera_in_use_is_left_running():
    with opened() as camera:
        for format in ("nv12", "yuyv"):
            with pytest.raises(OSError, match="the camera is in use: '/dev/video0'"):
                opened(format=format, fps=5)
        assert_bars(camera.read(), BARS)


def test_a_damaged_frame_is_skipped():
    with stalled(timeout=0.2) as camera:
        vivid.control(SINGLE_PLANAR, "Inject V4L2_BUF_FLAG_ERROR", 1)
        vivid.control(SINGLE_PLANAR, "Percentage of Dropped Buffers", 0)
        camera._timeout, taken, take = 60, [], camera._device.take
        camera._device.take = lambda: taken.append(take()) or taken[-1]
        frame = camera.read()
    assert [(each.is_damaged, each.timestamp == frame.timestamp) for each in taken if each] == [(1, 0), (0, 1)]


def test_a_timeout_and_ctrl_c_leave_it_usable():
    with stalled(timeout=0.2) as camera, pytest.raises(TimeoutError, match="/dev/video0 gave no frame in 0.2 s"):
        camera.read()
    with stalled(timeout=None) as camera:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            soon(os.kill, os.getpid(), signal.SIGINT)
            camera.read()
        signal.signal(signal.SIGINT, previous)
        vivid.control(SINGLE_PLANAR, "Percentage of Dropped Buffers", 0)
        assert_bars(camera.read(), BARS)


def test_an_interrupt_after_any_system_call_loses_no_buffer():
    with opened() as camera:
        call = camera._device._call
        for nth in range(12):

            def interrupted(*arguments, calls=itertools.count(), nth=nth):  # noqa: B008
                result = call(*arguments)
                if next(calls) == nth:
                    raise KeyboardInterrupt
                return result

            camera._device._call = interrupted
            with pytest.raises(KeyboardInterrupt):
                while True:
                    camera.read()
        assert len([camera.read() for _ in range(camera.buffers)]) == 4


def test_closing_ends_another_threads_loop():
    camera = stalled(timeout=None)
    soon(camera.close)
    assert list(camera) == []
    for use in (camera.read, camera.__iter__):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_reads_nor_stops_it():
    with opened() as camera:
        if not (child := os.fork()):
            try:
                camera.read()
            except RuntimeError:
                camera.close()
                os._exit(7)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert len([frame.sequence for frame in itertools.islice(camera, 6)]) == 6


def test_a_failure_of_the_stream_is_an_error():
    with opened() as camera, pytest.raises(OSError, match="the camera has failed"):
        vivid.control(SINGLE_PLANAR, "Inject Fatal Streaming Error", 1)
        camera.read()


@pytest.fixture(scope="module")
def through_a_graph():
    """Runs frames through a graph that must read them in place, and returns its registrations and their buffers."""
    shape = SMALL[::-1]
    out = {"y": sm.empty(shape, "float32")}

    def run(frames):
        counts, places = SimCounts(), set()
        with sm.profile() as profile:
            for frame in frames:
                graph.run({"luma": frame.planes[0]}, out=out, copy=False)
                assert np.array_equal(out["y"].round(), frame.planes[0]) and out["y"].any()
                assert runtime.is_dma_buf(frame.planes[0])
                places.add(os.fstat(sm.locate(frame.planes[0]).fd).st_ino)
        assert (counts.executions, counts.copied_bytes, profile.copies) == (16, 0, [])
        return counts.registrations, len(places)

    with qe.compile([luma_reader(shape)], backend="sim") as context:
        graph = context.graph()
        graph.run({"luma": sm.zeros(shape, "uint8")}, out=out)
        yield run


@pytest.mark.parametrize("path", CAMERAS)
def test_from_the_camera_through_a_graph_with_no_copy(path, through_a_graph):
    vivid.show_noise(path)
    with opened(path) as camera:
        assert through_a_graph(itertools.islice(camera, 16)) == (camera.buffers, camera.buffers)


@pytest.mark.parametrize(("mode", "pooled"), [("dmabuf", False), ("dmabuf-import", True)])
def test_from_gstreamers_camera_through_a_graph_with_no_copy(mode, pooled, through_a_graph, monkeypatch):
    from pipelines import playing, samples

    vivid.show_noise(SINGLE_PLANAR)
    if pooled:
        monkeypatch.delattr(sm.Buffer, "from_fd")  # The frames must lie in buffers of our own.
    caps = "video/x-raw,format=NV12,width=320,height=180,framerate=30/1"
    with playing(f"v4l2src device={SINGLE_PLANAR} io-mode={mode} num-buffers=16 ! {caps}", pooled) as sink:
        registrations, buffers = through_a_graph(map(sm.Frame.from_gst, samples(sink)))
    assert registrations == buffers <= 10


def test_the_page_on_cameras():
    names = {}
    for step in manual.steps(PROJECT / "docs/guide/cameras.md"):
        exec(step, names)
    np.testing.assert_allclose(255 * names["pixels"][0, :, 112, 14::28].T, BARS, atol=4)


def test_unplugging_ends_a_read_and_spares_the_frames():
    try:
        with opened(timeout=None) as camera:
            frame = camera.read()
            vivid.control(SINGLE_PLANAR, "Percentage of Dropped Buffers", 100)
            unplugging = soon(vivid.unplug)
            with pytest.raises(OSError, match="the camera was unplugged") as caught:
                for _ in camera:
                    pass
            unplugging.join()
        assert caught.value.errno == errno.ENODEV
        assert_bars(frame, BARS)
    finally:
        vivid.plug()
