"""Photographs for the models that see, from scikit-image's package. Calibration and testing share no photograph."""

import importlib.util
from pathlib import Path

import numpy as np
from PIL import Image

FOLDER = Path(importlib.util.find_spec("skimage").origin).parent / "data"
FOR_CALIBRATION = ("astronaut.png", "coffee.png", "motorcycle_left.png", "ihc.png", "grass.png", "coins.png")
FOR_TESTING = ("chelsea.png", "rocket.jpg", "camera.png", "brick.png")
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def crops(names, each, side=224):
    """Yield so many seeded crops of each photograph, normalized as for ImageNet."""
    random = np.random.default_rng(0)
    for _ in range(each):
        for name in names:
            image = Image.open(FOLDER / name).convert("RGB")
            size = int(min(image.size) * random.uniform(0.6, 1))
            left, top = (int(random.integers(extent - size + 1)) for extent in image.size)
            pixels = np.float32(image.resize((side, side), box=(left, top, left + size, top + size))) / 255
            yield ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None].copy()
