"""Transcribes English speech with Whisper, whose decoder reads the encoder's results where the NPU wrote them.

The encoder runs once, and gives each decoder layer's keys and values of the audio. The decoder runs once for each
token, and appends to a cache of its own.
"""

import argparse
import wave

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import qnn_exec as qe
import sharedmem as sm

MODEL, RATE, MOST_TOKENS = "openai/whisper-tiny", 16_000, 224
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
# The lowest float32, which transformers would use, is beyond the NPU's half precision.
MASKED = -1e4


def heads(attention: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return x.reshape(1, -1, attention.num_heads, attention.head_dim).transpose(1, 2)


class Encoder(torch.nn.Module):
    def __init__(self, model: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.encoder, self.readers = model.model.encoder, model.model.decoder.layers

    def forward(self, features: torch.Tensor) -> dict[str, list[torch.Tensor]]:
        encoder, gelu = self.encoder, torch.nn.functional.gelu
        x = gelu(encoder.conv2(gelu(encoder.conv1(features)))).mT
        x = x + encoder.embed_positions.weight[: x.shape[1]]
        for layer in encoder.layers:
            x = layer(x, None)
        x, attentions = encoder.layer_norm(x), [layer.encoder_attn for layer in self.readers]
        return {
            "audio_keys": [heads(each, each.k_proj(x)).half() for each in attentions],
            "audio_values": [heads(each, each.v_proj(x)).half() for each in attentions],
        }


class DecoderStep(torch.nn.Module):
    def __init__(self, model: WhisperForConditionalGeneration) -> None:
        super().__init__()
        self.decoder, self.output = model.model.decoder, model.proj_out

    def forward(self, token, position, keys, values, audio_keys, audio_values) -> dict:
        x = self.decoder.embed_tokens(token) + self.decoder.embed_positions.weight.index_select(0, position)
        mask = torch.where(torch.arange(MOST_TOKENS, dtype=torch.int32) < position, 0.0, MASKED)
        new_keys, new_values = [], []
        for index, layer in enumerate(self.decoder.layers):
            own, normed = layer.self_attn, layer.self_attn_layer_norm(x)
            query, key, value = (heads(own, project(normed)) for project in (own.q_proj, own.k_proj, own.v_proj))
            new_keys.append(key.half())
            new_values.append(value.half())
            # Only the scores are joined. Joining the new key to the cache would copy the cache.
            query = query * own.scaling
            weights = torch.cat([query @ keys[index].float().mT + mask, query @ key.mT], 3).softmax(3)
            x = x + own.out_proj((weights[..., :-1] @ values[index].float() + weights[..., -1:] * value).view(1, -1))

            cross = layer.encoder_attn
            query = heads(cross, cross.q_proj(layer.encoder_attn_layer_norm(x)) * cross.scaling)
            weights = (query @ audio_keys[index].float().mT).softmax(3)
            x = x + cross.out_proj((weights @ audio_values[index].float()).view(1, -1))
            x = x + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
        return {"logits": self.output(self.decoder.layer_norm(x))[0], "new_keys": new_keys, "new_values": new_values}


class Transcriber:
    """Whisper for this many seconds of audio. It was trained on 30, and fewer are faster but less accurate.

    The compiled graphs are checked on the sample, which should be real speech.
    """

    def __init__(self, sample: np.ndarray, seconds: int, backend: str, **options) -> None:
        model = WhisperForConditionalGeneration.from_pretrained(MODEL, attn_implementation="eager")
        self.processor, self.samples = WhisperProcessor.from_pretrained(MODEL), seconds * RATE
        encoder, features = Encoder(model), torch.from_numpy(self.features(sample))
        with torch.no_grad():
            audio = encoder(features)
        empty = [torch.zeros(1, each.shape[1], MOST_TOKENS, each.shape[3]).half() for each in audio["audio_keys"]]
        zero = torch.zeros(1, dtype=torch.int32)
        examples = {"token": zero, "position": zero, "keys": empty, "values": empty, **audio}

        self.encode = qe.compile_torch(encoder, (features,), backend=backend, **options).graph().bind()
        graph = qe.compile_torch(DecoderStep(model), examples, backend=backend, **options).graph()
        cache = {name.removeprefix("new_"): name for name in graph.outputs if name.startswith("new_")}
        # The encoder's outputs are the decoder's inputs: the same arrays, registered with both contexts.
        self.decode = graph.bind(self.encode.outputs, append=cache)

    def features(self, audio: np.ndarray) -> np.ndarray:
        if len(audio) > self.samples:
            raise ValueError(f"the audio lasts {len(audio) / RATE:.1f} s, and the encoder takes {self.samples // RATE}")
        extract = self.processor.feature_extractor
        return extract(audio, sampling_rate=RATE, max_length=self.samples, return_tensors="np").input_features

    def feed(self, token: int) -> np.ndarray:
        self.decode.inputs["token"][0], self.decode.inputs["position"][0] = token, self.decode.length
        return self.decode.run()["logits"]

    def transcribe(self, audio: np.ndarray) -> str:
        self.encode.inputs["features"][...] = self.features(audio)
        self.encode.run()
        tokenizer, self.decode.length = self.processor.tokenizer, 0
        tokens = tokenizer.convert_tokens_to_ids(PROMPT)
        for token in tokens[:-1]:
            self.feed(token)
        while tokens[-1] != tokenizer.eos_token_id and len(tokens) < MOST_TOKENS:
            tokens.append(int(self.feed(tokens[-1]).argmax()))
        return tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip()


def read_wave(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise ValueError(f"{path} does not have 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        times = np.arange(0, len(frames), file.getframerate() / RATE)
    return np.interp(times, np.arange(len(frames)), frames.mean(1) / 32768)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", help="a 16-bit .wav file")
    parser.add_argument(
        "--seconds", type=int, default=30, choices=range(1, 31), metavar="1..30", help="the encoder window"
    )
    parser.add_argument("--backend", default="sim", help="htp on a device")
    arguments = parser.parse_args()

    audio = read_wave(arguments.audio)
    transcriber = Transcriber(audio, arguments.seconds, arguments.backend)
    with sm.profile() as profile:
        text = transcriber.transcribe(audio)
    print(f"{text}\n\n{profile}")


if __name__ == "__main__":
    main()
