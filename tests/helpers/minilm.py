"""MiniLM served from buckets, against onnxruntime's unpadded runs."""

import warnings
from unittest import mock

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import qnn_exec as qe
from qnn_exec._compiler import jobs

TEXT = "A service gets sentences of every length, and none of them should have to wait for a compiler. " * 8


def least_cosine(sizes, lengths):
    """Serve these lengths, with no warning and no compile after the start. Return the worst token's cosine."""
    path, words = (hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json"))
    tokenizer, reference, cosines = Tokenizer.from_file(words), onnxruntime.InferenceSession(path), []
    tokenizer.no_padding()
    ids = np.array([tokenizer.encode(TEXT).ids], "int64")
    with warnings.catch_warnings(action="error"):
        session = qe.InferenceSession(path, buckets={"sequence_length": sizes})
        with mock.patch.object(jobs, "_run_worker", side_effect=AssertionError("it compiles after the start")):
            for given in (ids[:, :length] for length in lengths):
                feed = {"input_ids": given, "attention_mask": np.ones_like(given), "token_type_ids": 0 * given}
                (ours,), (theirs,) = session.run(None, feed), reference.run(None, feed)
                assert ours.shape == theirs.shape == (1, lengths[len(cosines)], 384)
                norms = np.linalg.norm(ours, axis=2) * np.linalg.norm(theirs, axis=2)
                cosines.append(((ours * theirs).sum(axis=2) / norms).min())
    assert [shapes[0] for shapes in session.parts] == [(1, size) for size in sizes]
    assert all(part.device == "npu" for parts in session.parts.values() for part in parts)
    return np.min(cosines)
