"""Writes DETR, a detector of COCO's objects, as an ONNX model and a file of labels for detect_objects.py."""

import argparse
import re
import warnings
from pathlib import Path

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

MODEL, BACKBONE = "facebook/detr-resnet-50", "model.backbone.conv_encoder.model."


def renamed(key: str) -> str:
    """Return the name in transformers' ResNet of a weight of timm's."""
    key = re.sub(r"^(conv|bn)1", r"embedder.embedder.\1", key.removeprefix(BACKBONE))
    key = re.sub(r"layer(\d)\.", lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.", key)
    key = re.sub(r"(conv|bn)(\d)", lambda found: f"layer.{int(found[2]) - 1}.{found[1]}", key)
    key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")


def load_detr() -> torch.nn.Module:
    """Load the model without timm and torchvision, for which its backbone is stored."""
    labels = transformers.DetrConfig.get_config_dict(MODEL)[0]["id2label"]
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(out_features=["stage4"]), id2label=labels
    )
    model = transformers.DetrForObjectDetection.from_pretrained(MODEL, config=config)
    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    backbone = {renamed(key): value for key, value in stored.items() if key.startswith(BACKBONE)}
    model.model.backbone.model.load_state_dict(backbone)
    return model.eval()


class Detector(torch.nn.Module):
    def __init__(self, detr: torch.nn.Module) -> None:
        super().__init__()
        self.detr = detr

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = self.detr(pixels)
        return result.logits, result.pred_boxes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(640, 480), metavar=("WIDTH", "HEIGHT"))
    arguments = parser.parse_args()

    transformers.logging.set_verbosity_error()  # It would report the backbone's weights as missing.
    detr, example = load_detr(), torch.zeros(1, 3, *arguments.size[::-1])
    names = {"input_names": ["pixels"], "output_names": ["logits", "pred_boxes"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Detector(detr).eval(), (example,), arguments.output, dynamo=False, **names)
    labels = [label for _, label in sorted(detr.config.id2label.items())]
    arguments.output.with_suffix(".txt").write_text("\n".join(labels), "utf-8")


if __name__ == "__main__":
    main()
