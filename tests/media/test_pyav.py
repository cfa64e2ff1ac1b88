import gc
import sys

import av
import numpy as np
import pytest
from pictures import BARS, assert_bars, bars, write_video
from support import address

import sharedmem as sm

FORMATS = "yuv420p yuvj420p nv12 nv21 yuyv422 uyvy422 rgb24 bgr24 rgba rgb0 bgra bgr0"


def made(format, size=(200, 50), **options):
    return av.VideoFrame.from_ndarray(bars(*size), "rgb24").reformat(format=format, **options)


@pytest.mark.parametrize("size", [(200, 50), (203, 51)])
@pytest.mark.parametrize("format", FORMATS.split())
def test_every_format_is_viewed_in_place(format, size):
    source = made(format, size)
    frame = sm.Frame.from_av(source)
    assert frame.size == size
    assert_bars(frame, BARS)
    for ours, theirs in zip(frame.planes, source.planes, strict=True):
        assert (address(ours), ours.strides[0], ours.flags.writeable) == (theirs.buffer_ptr, theirs.line_size, False)


def test_gray():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7), np.uint8)
    assert np.array_equal(sm.Frame.from_av(av.VideoFrame.from_ndarray(pixels, "gray")).planes[0], pixels)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
def test_a_decoded_video_has_its_colours_and_times(matrix, full_range, tmp_path):
    write_video(tmp_path / "bars.mp4", [bars(1920, 1080)] * 2, matrix, full_range)
    with av.open(tmp_path / "bars.mp4") as video:
        frames = [sm.Frame.from_av(each) for each in video.decode(video=0)]
    assert [(each.matrix, each.full_range, each.timestamp) for each in frames] == [
        (matrix, full_range, time) for time in (0, 0.04)
    ]
    assert_bars(frames[-1], BARS)


def test_a_view_keeps_its_picture_while_the_decoder_goes_on(tmp_path):
    write_video(tmp_path / "fade.mp4", [np.full((64, 64, 3), 10 * level, np.uint8) for level in range(20)])
    with av.open(tmp_path / "fade.mp4") as video:
        kept = []
        for decoded in video.decode(video=0):
            kept.append(sm.Frame.from_av(decoded).planes[0][1:])
            decoded.make_writable()
            np.frombuffer(decoded.planes[0], np.uint8).fill(0)
    del decoded, video
    gc.collect()
    np.testing.assert_allclose([view.mean() for view in kept], 16 + np.arange(20) * 10 * 219 / 255, atol=2)


def test_the_last_view_lets_the_frame_go():
    source = made("yuyv422")
    before = sys.getrefcount(source)
    view = sm.Frame.from_av(source).planes[0][::2]
    assert sys.getrefcount(source) > before
    del view
    assert sys.getrefcount(source) == before


def test_rows_that_run_upwards():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
    source, graph = av.VideoFrame.from_ndarray(pixels, "rgb24"), av.filter.Graph()
    graph.link_nodes(
        graph.add("buffer", "video_size=10x6:pix_fmt=rgb24:time_base=1/25"), graph.add("vflip"), graph.add("buffersink")
    ).configure()
    graph.push(source)
    (plane,) = sm.Frame.from_av(graph.pull()).planes
    assert plane.strides[0] < 0 and np.array_equal(plane, pixels[::-1])


def test_what_a_frame_cannot_hold():
    with pytest.raises(ValueError, match="cannot hold yuv420p10le: pass frame.reformat"):
        sm.Frame.from_av(made("yuv420p10le"))
    with pytest.raises(TypeError, match="av.VideoFrame, not a ndarray"):
        sm.Frame.from_av(bars(8, 8))
    source = made("yuv420p")
    source.colorspace = 9
    with pytest.warns(RuntimeWarning, match="matrix is bt2020") as caught:
        sm.Frame.from_av(source)
    assert caught[0].filename == __file__


def test_the_profiler_sees_a_converted_picture_and_its_advice_removes_it():
    decoded, pixels = made("yuv420p", (640, 360)), sm.empty((360, 640, 3), "uint8")
    with sm.profile(libraries=True, native=True) as before:
        for _ in range(3):
            expected = decoded.to_ndarray(format="rgb24")
    worst = max(before.lines, key=lambda line: line.nbytes)
    advised = worst.fixes[0].rpartition("in the loop:")[2].strip()
    follow = eval(f"lambda: {advised}", {"sm": sm, "decoded": decoded, "pixels": pixels})
    follow()
    with sm.profile(libraries=True, native=True) as after:
        follow()
    assert worst.nbytes >= 3 * pixels.nbytes and sum(line.nbytes for line in after.lines) < pixels.nbytes / 4
    assert np.median(np.abs(pixels.astype(int) - expected)) <= 2
