"""What `sm.Camera` refuses before it needs a camera. platforms/vm/test_camera.py has the rest."""

import errno

import psutil
import pytest
from support import IS_WINDOWS

import sharedmem as sm


def test_a_missing_camera_or_a_system_without_them(tmp_path):
    kind, said = (NotImplementedError, "needs Linux's V4L2") if IS_WINDOWS else (FileNotFoundError, "video9")
    with pytest.raises(kind, match=said):
        sm.Camera(tmp_path / "video9")


@pytest.mark.needs("fds")
def test_another_file_is_refused_unharmed_and_closed(tmp_path):
    (path := tmp_path / "film.mp4").write_bytes(b"film")
    fds = psutil.Process().num_fds()
    with pytest.raises(ValueError, match="film.mp4 is not a V4L2 device") as caught:
        sm.Camera(path)
    assert caught.traceback and (path.read_bytes(), psutil.Process().num_fds()) == (b"film", fds)


@pytest.mark.needs("fds")
def test_a_call_that_a_signal_cuts_short_is_made_again(tmp_path, monkeypatch):
    errors = [OSError(number, "planted") for number in (errno.ENODEV, errno.EINTR)]

    def ioctl(*arguments):
        raise errors.pop()

    monkeypatch.setattr("fcntl.ioctl", ioctl)
    (tmp_path / "video9").touch()
    with pytest.raises(OSError, match="the camera was unplugged"):
        sm.Camera(tmp_path / "video9")


@pytest.mark.needs("fds")
@pytest.mark.parametrize(
    ("options", "kind", "said"),
    [
        ({"format": "mjpeg"}, ValueError, "format must be one of 'rgb'"),
        ({"size": 640}, TypeError, "two integers"),
        ({"size": (0, 480)}, ValueError, "0x480"),
        ({"size": (2**32 + 640, 480)}, ValueError, "no camera has"),
        ({"buffers": 1}, ValueError, "from 2 to"),
        ({"fps": 0}, ValueError, "fps must be above 0"),
        ({"timeout": float("nan")}, ValueError, "timeout must be above 0"),
        ({"timeout": "1"}, TypeError, "timeout must be a number"),
    ],
)
def test_bad_arguments(options, kind, said, tmp_path):
    with pytest.raises(kind, match=said):
        sm.Camera(tmp_path / "video9", **options)
