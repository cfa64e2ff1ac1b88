"""ResNet-50 for a QCS6490, whose NPU has no floats. onnxruntime's tools quantize it so that its input is a camera's
frame as it is: uint8, with the colours last. Nothing is converted or copied on the way in."""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config
from PIL import Image, ImageOps
from transformers import ResNetForImageClassification

import qnn_exec as qe
import sharedmem as sm

MODEL, SOC, SIDE = "microsoft/resnet-50", "QCS6490", 224
PHOTO = get_sample_data("grace_hopper.jpg", asfileobj=False)


class FrameClassifier(torch.nn.Module):
    """The model with its preprocessing inside, so that the NPU does that too."""

    def __init__(self) -> None:
        super().__init__()
        self.resnet = ResNetForImageClassification.from_pretrained(MODEL)
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("gain", 1 / (255 * torch.tensor([0.229, 0.224, 0.225])))
        self.eval()

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        return self.resnet(((frame - self.mean) * self.gain).permute(0, 3, 1, 2)).logits


def frame_of(path: str, margin: float = 0, height: float = 0.5) -> np.ndarray:
    image = Image.open(path).convert("RGB")
    return np.array(ImageOps.fit(image, (SIDE, SIDE), bleed=margin, centering=(0.5, height)))[None]


class Crops(CalibrationDataReader):
    """A real product would calibrate on hundreds of frames from its own camera."""

    def __init__(self, paths: list[str]) -> None:
        places = [(path, margin, height) for path in paths for margin in (0, 0.1, 0.2) for height in (0.2, 0.8)]
        self._feeds = ({"frame": frame_of(*place).astype("float32")} for place in places)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def compile_quantized(model: FrameClassifier, calibration: list[str], backend: str) -> qe.Context:
    # A range of 0 to 255 in eight bits makes each stored value the pixel itself. The rest computes in sixteen.
    pixels = {"quant_type": QuantType.QUInt8, "rmin": np.float32(0), "rmax": np.float32(255)}
    overrides = {"frame": [pixels | {"convert": {"quant_type": QuantType.QUInt16}}]}
    types = {"activation_type": QuantType.QUInt16, "weight_type": QuantType.QInt8}
    with tempfile.TemporaryDirectory() as folder:
        plain, quantized, example = Path(folder, "float.onnx"), Path(folder, "qdq.onnx"), torch.zeros(1, SIDE, SIDE, 3)
        torch.onnx.export(model, (example,), plain, input_names=["frame"], output_names=["logits"], verbose=False)
        config = get_qnn_qdq_config(plain, Crops(calibration), per_channel=True, init_overrides=overrides, **types)
        quantize(plain, quantized, config)
        return qe.compile_onnx(quantized, SOC, backend=backend, quantized_io=True)


def classify(context: qe.Context, paths: list[str]) -> tuple[np.ndarray, sm.Profile]:
    """Each image's logits, and the profile of the runs."""
    graph, stored = context.graph(), []
    step = graph.bind()
    with sm.profile() as profile:
        for path in paths:
            step.inputs["frame"][...] = frame_of(path)  # A camera would write here.
            stored.append(step.run()["logits"].copy())
    return np.concatenate([graph.outputs["logits"].dequantize(logits) for logits in stored]), profile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", default=[PHOTO])
    parser.add_argument("--backend", default="sim", help="htp on a device")
    arguments = parser.parse_args()

    logging.disable(logging.WARNING)  # The exporter and the quantizer give much advice that does not apply.
    model = FrameClassifier()
    with compile_quantized(model, arguments.images, arguments.backend) as context:
        logits, profile = classify(context, arguments.images)
    for path, label in zip(arguments.images, logits.argmax(1), strict=True):
        print(f"{Path(path).name}: {model.resnet.config.id2label[label]}")
    print(f"\n{profile}")


if __name__ == "__main__":
    main()
