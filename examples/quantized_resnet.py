"""ResNet-18 for a QCS6490, whose NPU has no floats. One call quantizes it, and each frame then goes straight to the
input's stored values."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import ResNetForImageClassification

import qnn_exec as qe
import sharedmem as sm

MODEL, SOC, SIDE, INPUT = "microsoft/resnet-18", "QCS6490", 224, "pixel_values"
PHOTO = get_sample_data("grace_hopper.jpg", asfileobj=False)
MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def fill(path: str, out: np.ndarray, margin: int = 0, quantization: qe.Quantization | None = None) -> np.ndarray:
    image = Image.open(path).convert("RGB")
    frame = sm.Frame(np.asarray(image.crop((margin, margin, image.width - margin, image.height - margin))), "rgb")
    sm.convert_frame(frame, out, 1 / (255 * DEVIATION), -MEAN / DEVIATION, fit="crop", quantization=quantization)
    return out


def samples(paths: list[str]) -> Iterator[dict[str, np.ndarray]]:
    """A real product would calibrate on a hundred frames from its own camera."""
    for path in paths:
        for margin in range(0, 30, 5):
            yield {INPUT: fill(path, np.empty((1, SIDE, SIDE, 3), "float32"), margin)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", default=[PHOTO])
    parser.add_argument("--backend", default="sim", help="htp on a device")
    arguments = parser.parse_args()

    model, example = ResNetForImageClassification.from_pretrained(MODEL), torch.zeros(1, 3, SIDE, SIDE)
    options = {
        "quantize": "w8a16",
        "samples": samples(arguments.images),
        "quantized_io": True,
        "channels_last": [INPUT],
    }
    with qe.compile_torch(model, (example,), SOC, arguments.backend, **options) as context:
        graph = context.graph()
        step = graph.bind()
        with sm.profile() as profile:
            for path in arguments.images:
                fill(path, step.inputs[INPUT], quantization=graph.inputs[INPUT].quantization)
                print(f"{Path(path).name}: {model.config.id2label[int(step.run()['logits'].argmax())]}")
        print(f"\ncosine with the float model: {graph.agreement['logits']:.4f}\n\n{profile}")


if __name__ == "__main__":
    main()
