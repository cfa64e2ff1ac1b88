"""Checks a decoder at the end of its cache. The emulator would take minutes to get there, so torch fills the rest."""

import re

import torch
from support import PROJECT

from qnn_exec._frontends.decoder_export import checked_step
from qnn_exec._frontends.decoder_step import step_inputs


def prose(tokenizer, count, vocabulary):
    """The first tokens of some released scripts, less those that a cut vocabulary lacks."""
    scripts = sorted((PROJECT / "tests/samples/release-0.2").glob("*.py"))
    ids = tokenizer(re.sub(r"\s+", " ", "".join(path.read_text("utf-8") for path in scripts)), verbose=False).input_ids
    return [token for token in ids if token < vocabulary][:count]


def feed_through_torch(decoder, model, tokens):
    step, cache = checked_step(model, decoder.max_length)
    with torch.no_grad():
        slots = step(**step_inputs(tokens, 0, cache))
    for kind in cache:
        for layer, slot in enumerate(slots[f"new_{kind}"]):
            decoder._decode.inputs[f"{kind}_{layer}"][:, :, : len(tokens)] = slot.numpy()
    decoder._length = len(tokens)


def logits_at_both_ends(decoder, model, tokens, chunk):
    """Return ours and the model's own: at the first position, after the last chunk, and at the last position."""
    decoder.truncate(0)
    ours = [decoder.feed(tokens[0])]
    feed_through_torch(decoder, model, tokens[: -chunk - 1])
    ours += [decoder.feed(tokens[-chunk - 1 : -1]), decoder.feed(tokens[-1])]
    assert decoder.length == decoder.max_length
    with torch.no_grad():
        kept = torch.tensor([0, len(tokens) - 2, len(tokens) - 1])
        return ours, model(torch.tensor([tokens]), logits_to_keep=kept).logits[0]
