"""Stock models that strain half precision, each through the plainest call. Any warning but the expected one fails."""

import importlib.metadata
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from huggingface_hub import hf_hub_download
from speech import spoken
from transformers import AutoTokenizer, T5EncoderModel

import qnn_exec as qe

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
SPEECH = "The quickest way to learn a language, as anyone who has tried will tell you, is to live where it is spoken."
RATE, STEP, OVERLAP, FRAMES = 16000, 512, 64, 200


def cosine(ours, theirs):
    ours, theirs = np.float64(ours), np.float64(theirs)
    return (ours * theirs).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(theirs, axis=-1)


def only_warning(caught):
    (message,) = (str(warning.message) for warning in caught if warning.category is RuntimeWarning)
    return message


def test_t5s_encoder_agrees_with_torch_and_is_all_on_the_npu():
    model = T5EncoderModel.from_pretrained("google-t5/t5-small")
    text = AutoTokenizer.from_pretrained("google-t5/t5-small")("translate English to German: The house is small.")
    tokens = torch.tensor([text.input_ids])
    with qe.compile_torch(model, (tokens,), backend="sim") as context:
        graph = context.graph()
        assert [part.device for part in graph.parts] == ["npu"]
        (ours,) = graph.run({"input_ids": tokens}).values()
    with torch.no_grad():
        assert cosine(ours, model(tokens).last_hidden_state.numpy()).min() >= 0.999


def silero(name):
    return importlib.metadata.distribution("silero-vad").locate_file(f"silero_vad/data/{name}.onnx")


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    """Silence, on which the session checks itself, and then speech."""
    return np.pad(spoken(SPEECH, RATE, tmp_path_factory.mktemp("speech")), (10 * STEP, FRAMES * STEP))


def listen(session, audio):
    """Return each frame's probability of speech, and the state after it."""
    state, probabilities, states = np.zeros((2, 1, 128), np.float32), [], []
    for start in range(0, FRAMES * STEP, STEP):
        frame = audio[None, start : start + OVERLAP + STEP]
        probability, state = session.run(None, {"input": frame, "state": state, "sr": np.array(RATE)})
        probabilities.append(probability.item())
        states.append(state)
    return np.array(probabilities), np.array(states)


def test_silero_vad_follows_onnxruntime_on_the_npu(audio):
    path = silero("silero_vad_16k_op15")
    ours, our_states = listen(session := qe.InferenceSession(path, backend="sim"), audio)
    theirs, their_states = listen(onnxruntime.InferenceSession(path), audio)
    assert [part.device for parts in session.parts.values() for part in parts] == ["npu"]
    assert 10 < (theirs > 0.5).sum() < FRAMES - 10
    # Where speech begins, the CPU provider is as far off once the weights are rounded to half precision.
    errors = np.abs(ours - theirs)
    assert errors.max() < 0.1 and np.quantile(errors, 0.9) < 0.01
    assert cosine(our_states, their_states).min() >= 0.998


def test_sileros_default_file_says_that_it_runs_on_the_cpu(audio):
    path = silero("silero_vad")
    with pytest.warns(RuntimeWarning) as caught:
        ours, _ = listen(qe.InferenceSession(path, backend="sim"), audio)
    assert re.search(r"no part of .* runs on the NPU.*\(If\), as .*shapes are known ahead", only_warning(caught))
    np.testing.assert_allclose(ours, listen(onnxruntime.InferenceSession(path), audio)[0], atol=1e-4)


def test_piper_speaks_onnxruntimes_waveform_and_says_that_its_vocoder_is_on_the_cpu():
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json"))
    ids = json.loads(Path(settings).read_bytes())["phoneme_id_map"]
    phonemes = np.int64([[ids[sign][0] for sign in "_".join("^həlˈoʊ wˈɜːld.$")]])  # noqa: RUF001
    # The first and last scales are those of its noise.
    inputs = {"input": phonemes, "input_lengths": np.int64([phonemes.size]), "scales": np.float32([0, 1, 0])}
    with pytest.warns(RuntimeWarning) as caught:
        (ours,) = (session := qe.InferenceSession(path, backend="sim")).run(None, inputs)
    assert re.search(r"\d\d% of the work .* on the CPU.*'/dec/.*, as .*shapes are known ahead", only_warning(caught))
    (parts,) = session.parts.values()
    assert min(len(part.nodes) for part in parts if part.device == "npu") > 4
    (theirs,) = onnxruntime.InferenceSession(path).run(None, inputs)
    assert ours.shape == theirs.shape and cosine(ours, theirs).item() >= 0.99
