"""Runs GStreamer's pipelines."""

import contextlib

import gi

import sharedmem as sm

gi.require_versions({"Gst": "1.0", "GstAllocators": "1.0"})
from gi.repository import Gst, GstAllocators  # noqa: E402

__all__ = ["Gst", "GstAllocators", "playing", "samples"]
Gst.init(None)


@contextlib.contextmanager
def playing(description, pooled=False, **options):
    """Gives the appsink at the pipeline's end."""
    pipeline = Gst.parse_launch(f"{description} ! appsink name=sink sync=false max-buffers=1")
    sink = pipeline.get_by_name("sink")
    if pooled:
        sm.offer_gst_pool(sink, **options)
    pipeline.set_state(Gst.State.PLAYING)
    try:
        yield sink
    finally:
        pipeline.set_state(Gst.State.NULL)


def samples(sink):
    while (sample := sink.emit("try-pull-sample", 30 * Gst.SECOND)) is not None:
        yield sample
    error = sink.get_parent().get_bus().pop_filtered(Gst.MessageType.ERROR)
    assert sink.get_property("eos") and not error, error and error.parse_error()
