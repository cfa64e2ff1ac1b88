"""A stand-in for a 1080p camera, and the graph that copies_before.py and copies_after.py feed from it."""

from collections.abc import Iterator

import numpy as np

import qnn_exec as qe

HEIGHT, WIDTH = 1080, 1920


def light_meter() -> qe.GraphBuilder:
    """Takes planar pixels from 0 to 1, and averages each colour over three rows."""
    builder = qe.GraphBuilder("light_meter")
    pixels = builder.input("pixels", (1, 3, HEIGHT, WIDTH), "float16")
    numbers = builder.constant("row_numbers", np.int32([270, 540, 810]))
    rows = builder.op("Gather", [pixels, numbers], (1, 3, 3, WIDTH), params={"axis": 2})
    builder.output(builder.op("ReduceMean", [rows], (1, 3), name="colour", params={"axes": np.uint32([2, 3])}))
    return builder


def frames(count: int = 10) -> Iterator[np.ndarray]:
    """Interleaved bytes. As a driver does, it fills the same buffer for every frame."""
    frame = np.empty((HEIGHT, WIDTH, 3), np.uint8)
    for number in range(count):
        for channel, level in enumerate((20 * number % 256, 102, 51)):
            frame[..., channel].fill(level)
        yield frame
