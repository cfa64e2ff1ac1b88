"""What QNN's compiler estimates for our graph of a file, and for onnxruntime-qnn's graph of the same file.

An estimate is the same at every compile, so each is taken once. It covers the NPU's parts alone.
"""

import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import qnn_exec as qe

from . import models
from .harness import Row, child
from .models import IMAGE, pretrained, untrained

SOC = 77
_TEXT = {"input_ids": (1, 256), "attention_mask": (1, 256)}


@dataclasses.dataclass
class Case:
    file: Callable[[], Path]
    target: float = 1.02
    dimensions: dict[str, int] = dataclasses.field(default_factory=dict)
    quantized_io: bool = False


# fmt: off
CASES = {
    "ViT-B/16": Case(
        partial(pretrained, "ViTForImageClassification", "google/vit-base-patch16-224", pixel_values=IMAGE), 0.7),
    "DistilBERT, 256 tokens": Case(
        partial(pretrained, "DistilBertForSequenceClassification", models.DISTILBERT, **_TEXT), 0.7),
    "Whisper-tiny's encoder": Case(
        partial(pretrained, "WhisperModel", "openai/whisper-tiny", "encoder", input_features=(1, 80, 3000)), 0.7),
    "MiniLM, 128 tokens": Case(models.minilm, dimensions={"batch_size": 1, "sequence_length": 128}),
    "Silero VAD": Case(models.silero, dimensions={"batch": 1, "sequence": 576}),
    "wav2vec2-base, 2 seconds": Case(
        partial(pretrained, "Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", input_values=(1, 32000))),
    "ResNet-50": Case(models.resnet),
    # The peer leaves the quantizing of its input and output to the CPU, and so out of its estimate.
    "ResNet-50 in 8 bits": Case(models.quantized_resnet),
    "ResNet-50 in 8 bits, with quantized_io": Case(models.quantized_resnet, quantized_io=True),
    "ResNet-18": Case(partial(
        untrained, "resnet-18", "ResNet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])),
    "MobileNet-V2": Case(partial(untrained, "mobilenet-v2", "MobileNetV2", tf_padding=False)),
    "ConvNeXt-Tiny": Case(partial(untrained, "convnext-tiny", "ConvNext")),
}
# fmt: on


def compare(name: str) -> Row:
    from . import ort_peer

    path = (case := CASES[name]).file()
    ours = qe.estimate(path, SOC, case.dimensions, quantized_io=case.quantized_io).seconds
    with (
        tempfile.TemporaryDirectory() as folder,
        child(ort_peer.estimate, path, Path(folder, "profile.csv"), SOC, case.dimensions) as connection,
    ):
        theirs = connection.recv()
    return Row(f"estimate for SoC {SOC}: {name}", "onnxruntime-qnn", [ours], [theirs], case.target)


def estimates() -> Iterator[Row]:
    return map(compare, CASES)
