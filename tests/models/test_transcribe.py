"""examples/transcribe.py on whisper-tiny, with a short window: the emulator needs minutes for 30 seconds."""

import torch
from graphs import SimCounts
from speech import spoken
from support import PROJECT
from toy_decoders import assert_logits_match
from transformers import WhisperForConditionalGeneration

import sharedmem as sm

SECONDS = 3


def test_whispers_decoder_reads_the_encoders_results_in_place_and_agrees_with_torch(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(PROJECT / "examples")
    import transcribe

    spoken("Good morning, my friend.", transcribe.RATE, tmp_path)
    audio = transcribe.read_wave(str(tmp_path / "speech.wav"))
    transcriber, counts = transcribe.Transcriber(audio, SECONDS, "sim", check=False), SimCounts()
    with sm.profile() as profile, sm.no_copies():
        text = transcriber.transcribe(audio)
    assert text.lower().startswith("good morning")
    encode, decode = transcriber.encode, transcriber.decode
    assert len(encode.outputs) == 8 and all(decode.inputs[name] is array for name, array in encode.outputs.items())
    assert (counts.copied_bytes, profile.by_address_bytes) == (0, 0)
    assert profile.copied_bytes == decode.length * 8 * 384 * 2  # Only each token's own keys and values.

    # transformers' own model, with its table of positions cut to the same window.
    model = WhisperForConditionalGeneration.from_pretrained(transcribe.MODEL).requires_grad_(False)
    encoder, model.config.max_source_positions = model.model.encoder, 50 * SECONDS
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[: 50 * SECONDS])
    tokenizer = transcriber.processor.tokenizer
    tokens = tokenizer.convert_tokens_to_ids(transcribe.PROMPT) + tokenizer.encode(f" {text}", add_special_tokens=False)
    logits = model(torch.from_numpy(transcriber.features(audio)), decoder_input_ids=torch.tensor([tokens])).logits[0]
    assert logits[3:].argmax(1).tolist() == [*tokens[4:], tokenizer.eos_token_id]
    assert_logits_match(decode.outputs["logits"], logits[-1], 0.03)
