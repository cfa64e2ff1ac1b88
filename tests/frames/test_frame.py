import pickle

import numpy as np
import pytest

import sharedmem as sm


def numbered(*shape):
    return np.arange(np.prod(shape)).astype(np.uint8).reshape(shape)


@pytest.mark.parametrize(
    ("format", "given", "shapes"),
    [
        ("rgb", [(5, 7, 3)], [(5, 7, 3)]),
        ("bgra", [(5, 28)], [(5, 7, 4)]),
        ("gray", [(5, 7, 1)], [(5, 7)]),
        ("yuyv", [(5, 12)], [(5, 6, 2)]),
        ("nv12", [(5, 7), (3, 8)], [(5, 7), (3, 4, 2)]),
        ("nv21", [(6, 8)], [(4, 8), (2, 4, 2)]),
        ("i420", [(5, 7), (3, 4), (3, 4)], [(5, 7), (3, 4), (3, 4)]),
    ],
)
def test_padded_read_only_planes_are_viewed_in_place(format, given, shapes):
    arrays = [numbered(rows, columns + 3, *rest)[:, :columns] for rows, columns, *rest in given]
    for array in arrays:
        array.flags.writeable = False
    frame = sm.Frame(arrays[0] if len(arrays) == 1 else tuple(arrays), format)
    assert [plane.shape for plane in frame.planes] == shapes
    assert all(any(np.shares_memory(plane, array) for array in arrays) for plane in frame.planes)
    assert b"".join(plane.tobytes() for plane in frame.planes) == b"".join(array.tobytes() for array in arrays)
    assert (frame.size, frame.format) == (shapes[0][1::-1], format)
    assert (frame.matrix, frame.full_range, frame.timestamp, frame.sequence) == ("bt601", False, None, None)


def test_the_chroma_of_i420_in_one_array_may_start_within_a_row():
    y, u, v = sm.Frame(numbered(9, 4), "i420").planes
    assert (y.shape, u.tolist(), v[0, 0]) == ((6, 4), [[24, 25], [26, 27], [28, 29]], 30)


def test_size_leaves_out_a_decoders_padding():
    frame = sm.Frame(numbered(12, 8), "nv12", size=(5, 3))
    assert (frame.size, [plane.shape for plane in frame.planes]) == ((5, 3), [(3, 5), (2, 3, 2)])
    assert frame.planes[1][0, 0, 0] == 64
    frame = sm.Frame(numbered(2, 8, 2), "uyvy", size=(5, 2))
    assert (frame.size, frame.planes[0].shape) == ((5, 2), (2, 6, 2))


def test_a_frame_is_unchanging_and_survives_pickling():
    array = numbered(6, 4)
    frame = sm.Frame(array, "nv12", "bt709", True, timestamp=1.5, sequence=7)
    with pytest.raises(AttributeError):
        frame.size = (9, 9)
    copy = pickle.loads(pickle.dumps(frame))
    assert repr(copy) == "<Frame 4x4 nv12>"
    assert (copy.matrix, copy.full_range, copy.timestamp, copy.sequence) == ("bt709", True, 1.5, 7)
    assert np.array_equal(copy.planes[0], array[:4])


def test_a_torch_tensor_cannot_be_resized_under_its_frame():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(3, 4, 5, dtype=torch.uint8)
    frame = sm.Frame(tensor.permute(1, 2, 0), "rgb")
    tensor[2] = 9
    assert frame.planes[0][0, 0].tolist() == [0, 0, 9]
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)


@pytest.mark.parametrize(
    ("data", "format", "options", "message"),
    [
        (numbered(4, 4), "NV12", {}, "format must be one of 'rgb'"),
        (numbered(6, 4), "nv12", {"matrix": "bt2020"}, "matrix must be one of"),
        (numbered(6, 4), "nv12", {"full_range": "limited"}, "True or False"),
        (None, "rgb", {}, "not a NoneType"),
        (np.zeros((4, 4, 3)), "rgb", {}, "uint8, not float64"),
        (numbered(0, 4, 3), "rgb", {}, "cannot be empty"),
        (numbered(3, 4, 5), "rgb", {}, "channels last"),
        (numbered(4, 4, 4), "bgr", {}, r"\(rows, columns, 3\), not \(4, 4, 4\)"),
        (bytes(24), "nv12", {}, r"\(rows, columns\), not \(24,\)"),
        (numbered(4, 4), "nv12", {}, "tuple of planes"),
        (numbered(6, 8)[:, :4], "i420", {}, "must be contiguous"),
        ((), "gray", {}, "1 plane, not 0"),
        ((numbered(4, 4), numbered(2, 4)), "i420", {}, "3 planes, not 2"),
        ((numbered(5, 4), numbered(2, 4)), "nv12", {}, r"\(3, 2, 2\), not \(2, 2, 2\)"),
        ((numbered(4, 4), numbered(4, 4)), "nv12", {}, r"\(2, 2, 2\), not \(4, 2, 2\)"),
        ((numbered(4, 4), numbered(1, 4)), "nv12", {"size": (4, 3)}, "the chroma of 4x3"),
        (numbered(4, 5, 2), "yuyv", {}, "pairs"),
        (numbered(4, 4), "gray", {"size": (5, 4)}, "to 4x4"),
        (numbered(4, 4), "gray", {"size": (2.0, 4)}, "two integers"),
    ],
)
def test_bad_frames_are_refused_with_the_cause(data, format, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sm.Frame(data, format, **options)
