"""The check has nothing to say about stock models that are right. Quantized ones are in test_quantized_models.py."""

import runpy
import warnings

import numpy as np
import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from speech import spoken
from support import PROJECT

import qnn_exec as qe
from qnn_exec._compiler import jobs

RATE = 16000


def heard(name, folder):
    audio = spoken("The quick brown fox jumps.", RATE, folder)
    return transformers.AutoFeatureExtractor.from_pretrained(name)(audio, sampling_rate=RATE, return_tensors="pt")


def photo(side):
    image = Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((side, side))
    return torch.from_numpy(np.float32(image) / 127.5 - 1).permute(2, 0, 1)[None]


def whisper(folder, name="openai/whisper-tiny"):
    return transformers.WhisperModel.from_pretrained(name).encoder, heard(name, folder).input_features


def wav2vec2(folder, name="facebook/wav2vec2-base-960h"):
    return transformers.AutoModelForCTC.from_pretrained(name), heard(name, folder).input_values


def detr(folder):
    return runpy.run_path(str(PROJECT / "examples/export_detr.py"))["load_detr"](), photo(256)


def vit(folder):
    return transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224"), photo(224)


def distilbert(folder, name="distilbert/distilbert-base-uncased-finetuned-sst-2-english"):
    texts = ["A moving and funny film that I loved.", "Dull."]
    encoded = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, encoded.input_ids, encoded.attention_mask


@pytest.mark.parametrize("load", [whisper, wav2vec2, detr, vit, distilbert])
def test_a_stock_model_passes_with_one_compile_and_one_trial(load, tmp_path, monkeypatch):
    model, *examples = load(tmp_path)
    started, finished = [], jobs._finished
    monkeypatch.setattr(jobs, "_finished", lambda job, files: started.append(job) or finished(job, files))
    with warnings.catch_warnings(record=True, action="always") as caught:
        qe.compile_torch(model, tuple(examples), cache=False).close()
    said = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert [message for message in said if not message.startswith("The CPU runs")] == []
    assert [type(job).__name__ for job in started] == ["CompileOnnx", "Trial"]
