"""Sentiment with a stock DistilBERT, from transformers to the NPU in one call."""

import argparse
import itertools

import numpy as np
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import qnn_exec as qe
import sharedmem as sm

MODEL, BATCH, TOKENS = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 2, 16
SENTENCES = [
    "A dull, lifeless film that I could not wait to leave.",
    "Wonderful!",
    "Not worth it.",
    "I loved each minute.",
]


def classify(model, tokenizer, sentences: list[str], backend: str) -> tuple[np.ndarray, sm.Profile]:
    """Each sentence's logits, and the profile of the runs."""

    def encode(batch: list[str]) -> dict[str, np.ndarray]:
        full = [*batch, *itertools.repeat("", BATCH - len(batch))]
        encoded = tokenizer(full, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np")
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    logits = []
    with qe.compile_torch(model, encode([]), backend=backend) as context:
        step = context.graph().bind()
        with sm.profile() as profile:
            for start in range(0, len(sentences), BATCH):
                for name, tokens in encode(sentences[start : start + BATCH]).items():
                    step.inputs[name][...] = tokens
                logits += step.run()["logits"].tolist()
    return np.array(logits[: len(sentences)]), profile


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES, help=f"each is cut to {TOKENS} tokens")
    parser.add_argument("--backend", default="sim", help="htp on a device")
    arguments = parser.parse_args()

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    logits, profile = classify(model, tokenizer, arguments.sentences, arguments.backend)
    for sentence, label in zip(arguments.sentences, logits.argmax(1), strict=True):
        print(f"{model.config.id2label[label]}: {sentence}")
    print(f"\n{profile}")


if __name__ == "__main__":
    main()
