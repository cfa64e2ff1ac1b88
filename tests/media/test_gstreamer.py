import gc
import os

import numpy as np
import psutil
import pytest
from child import in_child
from graphs import SimCounts, luma_reader
from pictures import BARS, assert_bars
from pipelines import Gst, GstAllocators, playing, samples
from support import address, memfd

import qnn_exec as qe
import sharedmem as sm

SOURCE = "videotestsrc pattern=smpte100 num-buffers={} ! video/x-raw,format={},width={},height={}"
NOISE = "videotestsrc pattern=snow num-buffers={} ! video/x-raw,format=I420,width=320,height=192"
SMALL = Gst.Caps.from_string("video/x-raw,format=NV12,width=4,height=2")


@pytest.fixture(autouse=True)
def no_criticals(capfd):
    yield
    assert capfd.readouterr().err == ""


def only_frame(description, pooled=False, **options):
    with playing(description, pooled, **options) as sink:
        (sample,) = samples(sink)
        return sm.Frame.from_gst(sample)


def sample_of(*memories, caps=SMALL):
    buffer = Gst.Buffer.new()
    for memory in memories:
        buffer.append_memory(memory)
    return Gst.Sample.new(buffer, caps, None, None)


def wrapped(data):
    return Gst.Buffer.new_wrapped(bytes(data)).get_memory(0)


def of_fd(fd, nbytes):
    return GstAllocators.FdAllocator.alloc(
        GstAllocators.FdAllocator.new(), fd, nbytes, GstAllocators.FdMemoryFlags.NONE
    )


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize(
    "format", ["I420", "YV12", "NV12", "NV21", "YUY2", "UYVY", "RGB", "BGR", "RGBA", "RGBx", "BGRA", "BGRx"]
)
def test_every_format_at_a_size_that_needs_padding(format, pooled):
    frame = only_frame(SOURCE.format(1, format, 213, 51), pooled)
    assert frame.size == (213, 51)
    assert_bars(frame, BARS[:7])
    assert {(sm.is_shared(plane), plane.flags.writeable) for plane in frame.planes} == {(pooled, False)}


@pytest.mark.parametrize(
    ("colorimetry", "colours"),
    [
        ("bt601", ("bt601", False)),
        ("bt709", ("bt709", False)),
        ("1:4:0:0", ("bt601", True)),
        ("1:3:0:0", ("bt709", True)),
    ],
)
def test_a_frame_has_the_colours_of_its_caps(colorimetry, colours):
    convert = f" ! videoconvert ! video/x-raw,format=NV12,colorimetry=(string){colorimetry}"
    frame = only_frame(SOURCE.format(1, "RGB", 1920, 1080) + convert, pooled=True)
    assert (frame.matrix, frame.full_range) == colours and sm.is_shared(frame.planes[1])
    assert_bars(frame, BARS[:7], tolerance=5)  # videoconvert's matrix has 8 bits.


def test_another_matrix_warns():
    with pytest.warns(RuntimeWarning, match="matrix is bt2020") as caught:
        only_frame(SOURCE.format(1, "NV12", 64, 64) + ",colorimetry=bt2020")
    assert caught[0].filename == __file__


def through(codec):
    return SOURCE.format(1, "I420", 210, 50) + f" ! {codec}enc min-quantizer=0 max-quantizer=0 ! {codec}dec"


@pytest.mark.parametrize("codec", ["vp8", "vp9"])
def test_a_decoder_fills_the_pool(codec):
    frame = only_frame(through(codec), pooled=True)
    assert_bars(frame, BARS[:7])
    assert all(map(sm.is_shared, frame.planes))


def test_a_decoders_own_pitch_and_offsets():
    frame = only_frame(through("vp9"), pooled=True, padded=True)
    assert frame.planes[0].strides[0] > 256
    assert_bars(frame, BARS[:7])


@pytest.mark.parametrize("pooled", [False, True])
def test_a_view_keeps_its_buffer_from_the_pool_and_outlives_the_pipeline(pooled, live):
    fds, kept, places = psutil.Process().num_fds(), [], set()
    with playing(NOISE.format(30), pooled) as sink:
        for number, frame in enumerate(map(sm.Frame.from_gst, samples(sink))):
            assert (frame.sequence, frame.timestamp) == (number, pytest.approx(number / 30))
            places.add(address(frame.planes[0]))
            if number < 3:
                kept.append((frame.planes[0][1:], frame.planes[0][1:].copy()))
    del sink, frame
    assert len(places) <= 9 and len({copy.tobytes() for _, copy in kept}) == 3
    assert all(np.array_equal(*pair) for pair in kept)
    del kept
    gc.collect()
    sm.trim()
    assert live() == 0 and psutil.Process().num_fds() <= fds


@pytest.fixture(scope="module")
def reader():
    with qe.compile([luma_reader((192, 320))], backend="sim") as context:
        graph, out = context.graph(), {"y": sm.empty((192, 320), "float32")}

        def read(luma):
            assert np.array_equal(graph.run({"luma": luma}, out=out, copy=False)["y"].round(), luma)

        read(sm.zeros((192, 320), "uint8"))
        yield read


def test_a_buffer_of_the_pool_keeps_its_registration(reader):
    counts, places = SimCounts(), set()
    with playing(NOISE.format(30) + " ! vp8enc deadline=1 ! vp8dec", pooled=True) as sink:
        for frame in map(sm.Frame.from_gst, samples(sink)):
            reader(frame.planes[0])
            places.add(sm.locate(frame.planes[0]).fd)
    assert (counts.executions, counts.registrations, counts.copied_bytes) == (30, len(places), 0) and len(places) <= 6


def test_an_fd_that_arrives_again_keeps_its_registration(reader):
    caps, nbytes = Gst.Caps.from_string("video/x-raw,format=GRAY8,width=320,height=192"), 320 * 192
    counts, ring, random = SimCounts(), [memfd(bytes(nbytes)) for _ in range(3)], np.random.default_rng(0)
    for fd in ring * 4:
        os.pwrite(fd, written := random.bytes(nbytes), 0)
        (luma,) = sm.Frame.from_gst(sample_of(of_fd(os.dup(fd), nbytes), caps=caps)).planes
        assert luma.tobytes() == written
        reader(luma)
        del luma
    assert (counts.registrations, counts.copied_bytes) == (3, 0)


def test_planes_in_memories_of_every_kind(tmp_path):
    (tmp_path / "chroma").write_bytes(bytes([9, 8, 7, 6]))
    luma = of_fd(memfd(bytes(range(20))), 20)
    luma.resize(12, 8)
    for chroma in (wrapped([9, 8, 7, 6]), of_fd(os.open(tmp_path / "chroma", os.O_RDONLY), 4)):
        frame = sm.Frame.from_gst(sample_of(luma, chroma))
        assert [plane.ravel().tolist() for plane in frame.planes] == [list(range(12, 20)), [9, 8, 7, 6]]
        assert (list(map(sm.is_shared, frame.planes)), frame.timestamp, frame.sequence) == ([True, False], None, None)


def test_a_pool_can_be_offered_to_a_pipeline_that_is_running():
    with playing(NOISE.format(12)) as sink:
        frames = map(sm.Frame.from_gst, samples(sink))
        assert not sm.is_shared(next(frames).planes[0])
        sm.offer_gst_pool(sink)
        assert sm.is_shared(list(frames)[-1].planes[0])


def test_a_stream_that_is_not_video_is_left_alone():
    with playing("audiotestsrc num-buffers=1", pooled=True) as sink:
        (sample,) = samples(sink)
    with pytest.raises(ValueError, match="no raw video: its caps are audio/x-raw"):
        sm.Frame.from_gst(sample)


def test_what_is_refused():
    with pytest.raises(TypeError, match="its stream has ended"):
        sm.Frame.from_gst(None)
    with pytest.raises(TypeError, match="takes an appsink"):
        sm.offer_gst_pool(Gst.ElementFactory.make("videotestsrc"))
    with pytest.raises(ValueError, match="cannot hold Y444: have videoconvert"):
        only_frame(SOURCE.format(1, "Y444", 64, 64))
    with pytest.raises(ValueError, match="a plane starts at 8, but the buffer has 8 bytes"):
        sm.Frame.from_gst(sample_of(wrapped(range(8))))
    with pytest.raises(ValueError, match="do not fit in the frame's 11 bytes"):
        sm.Frame.from_gst(sample_of(wrapped(range(11))))
    with pytest.raises(ValueError, match="no raw video: its caps are None"):
        sm.Frame.from_gst(sample_of(wrapped(range(12)), caps=None))


def test_a_wrapper_that_hides_its_address_is_an_error(monkeypatch):
    sample = sample_of(wrapped(range(12)))
    monkeypatch.setattr(Gst.Memory, "__hash__", lambda memory: 16)
    with pytest.raises(RuntimeError, match="does not show where a Memory lies"):
        sm.Frame.from_gst(sample)


@in_child
def test_a_full_budget_stops_the_pipeline():
    import warnings

    sm.configure(limit="1M")
    with warnings.catch_warnings(record=True) as caught, playing(SOURCE.format(1, "NV12", 1920, 1080), True) as sink:
        assert sink.get_parent().get_bus().timed_pop_filtered(60 * Gst.SECOND, Gst.MessageType.ERROR)
    assert "a pipeline got no buffer" in str(caught[0].message) and "limit" in str(caught[0].message)


@in_child(quiet=True)
def test_exit_with_a_running_pipeline_and_a_live_frame():
    pipeline = Gst.parse_launch(NOISE.format(-1) + " ! appsink name=sink sync=false max-buffers=1 drop=true")
    sm.offer_gst_pool(pipeline.get_by_name("sink"))
    pipeline.set_state(Gst.State.PLAYING)
    frame = sm.Frame.from_gst(pipeline.get_by_name("sink").emit("pull-sample"))
    assert sm.is_shared(frame.planes[0])
