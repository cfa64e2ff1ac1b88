"""Stock models as ONNX files from torch's default export, which are kept in build/bench/models."""

import importlib.metadata
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent.parent / "build/bench/models"
IMAGE = (1, 3, 224, 224)
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def _kept(name: str, write: Callable[[Path], object]) -> Path:
    """Return a model's file, which an interrupted run does not leave half written."""
    if not (folder := FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"):
            write(Path(draft := tempfile.mkdtemp(dir=FOLDER), "model.onnx"))
        Path(draft).rename(folder)
    return folder / "model.onnx"


def _export(model: Any, shapes: dict[str, tuple[int, ...]], path: Path) -> None:
    import torch

    examples = {
        name: torch.ones(shape, dtype=torch.int64 if name.endswith(("_ids", "_mask")) else torch.float32)
        for name, shape in shapes.items()
    }
    with torch.no_grad():
        torch.onnx.export(model.eval(), (), path, kwargs=examples, verbose=False)


def pretrained(kind: str, name: str, part: str = "", **shapes: tuple[int, ...]) -> Path:
    """Export a model of transformers' class `kind`, or one of its submodules."""

    def write(path: Path) -> None:
        import transformers

        _export(getattr(transformers, kind).from_pretrained(name).get_submodule(part), shapes, path)

    return _kept(name.split("/")[-1], write)


def untrained(name: str, family: str, **settings: Any) -> Path:
    """Export one of transformers' classifiers for ImageNet, with random weights."""

    def write(path: Path) -> None:
        import transformers

        config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
        _export(getattr(transformers, f"{family}ForImageClassification")(config), {"pixel_values": IMAGE}, path)

    return _kept(name, write)


def resnet() -> Path:
    return pretrained("ResNetForImageClassification", "microsoft/resnet-50", pixel_values=IMAGE)


def quantized_resnet() -> Path:
    """ResNet-50 in 8 bits. It is calibrated on noise, as an estimate does not depend on the scales."""

    def write(path: Path) -> None:
        import numpy as np
        from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
        from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config

        feeds = iter([{"pixel_values": np.random.default_rng(0).standard_normal(IMAGE, np.float32)}])
        reader = type("Noise", (CalibrationDataReader,), {"get_next": lambda self: next(feeds, None)})()
        quantize(resnet(), path, get_qnn_qdq_config(resnet(), reader, per_channel=True, weight_type=QuantType.QInt8))

    return _kept("resnet-50-quantized", write)


def minilm() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def silero() -> Path:
    return Path(importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k_op15.onnx"))
