"""Decoder, on the stored sample: a toy model with 18 positions and chunks of 4. torch's logits are stored with it."""

import concurrent.futures
import copy
import sys

import numpy as np
import pytest
from child import in_child
from storms import storm
from support import SAMPLES

import qnn_exec as qe
import sharedmem as sm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FILE, STORED = SAMPLES / "decoder-v1.bin", dict(np.load(SAMPLES / "decoder-v1.npz"))
TEXT = STORED["tokens"].tolist()


def assert_follows(logits, length):
    np.testing.assert_allclose(logits, STORED["logits"][length - 1], atol=0.03)


@pytest.fixture(scope="module")
def context():
    with qe.load(FILE, "sim") as context:
        yield context


@pytest.mark.parametrize(
    ("counts", "runs"),
    [([1] * 18, 18), ([18], 6), ([4, 5, 6, 3], 8), ([2, 3, 9, 4], 6), ([14, 2, 2], 7), ([3, 13, 1, 1], 7)],
    ids=str,
)
def test_a_text_in_any_pieces_gives_torchs_logits(context, counts, runs):
    decoder, results = qe.Decoder(context), {}
    with sm.profile() as profile, sm.no_copies():
        for count in counts:
            logits = decoder.feed(TEXT[decoder.length : decoder.length + count])
            results[decoder.length] = logits
    for length, logits in results.items():
        assert_follows(logits, length)
    assert list(results) == np.cumsum(counts).tolist() and decoder.max_length == 18
    assert (profile.runs, profile.registrations, profile.by_address_bytes) == (runs, 0, 0)
    assert {row.reason for row in profile.copies} == {"appended to a cache", "returned by Decoder.feed"}


def test_truncate_keeps_a_prefix_and_hides_the_rest(context):
    decoder = qe.Decoder(context)
    for kept in (0, 1, 7, 16, 17):
        decoder.truncate(0)
        decoder.feed(TEXT[:kept] + [(token + 1) % 50 for token in TEXT[kept:]])
        decoder.truncate(np.int64(kept))
        assert_follows(decoder.feed(TEXT[kept]), kept + 1)
    assert decoder.length == 18


def test_tokens_come_in_many_forms(context):
    decoder = qe.Decoder(context)
    for tokens in (TEXT[0], np.int64(TEXT[1]), (*TEXT[2:4],), np.uint8(TEXT[4:7]), [TEXT[7:9]], sm.asarray(TEXT[9:12])):
        assert_follows(decoder.feed(tokens), decoder.length)
    assert decoder.length == 12


def test_a_refused_call_changes_nothing(context):
    decoder = qe.Decoder(context)
    decoder.feed(TEXT[:10])
    for call, argument, error, said in (
        (decoder.feed, [1] * 9, ValueError, "holds 10 of 18 tokens, and cannot take 9"),
        (decoder.feed, [1] * 6 + [50], ValueError, "token 50 is out of range"),
        (decoder.feed, -1, ValueError, "token -1 is out of range"),
        (decoder.feed, 2**32 + 1, ValueError, "out of range"),
        (decoder.feed, [], ValueError, "at least one"),
        (decoder.feed, [[1, 2], [3, 4]], ValueError, "one sequence"),
        (decoder.feed, [1.0], TypeError, "integer ids"),
        (decoder.feed, "hello", TypeError, "integer ids"),
        (decoder.feed, {"input_ids": [1]}, TypeError, "integer ids"),
        (decoder.feed, None, TypeError, "integer ids"),
        (decoder.truncate, 11, ValueError, "from 0 to the 10 tokens"),
        (decoder.truncate, -1, ValueError, "from 0 to the 10 tokens"),
        (decoder.truncate, 2.0, TypeError, "integer"),
        (copy.copy, decoder, TypeError, "cannot be pickled or copied"),
    ):
        with pytest.raises(error, match=said):
            call(argument)
    assert_follows(decoder.feed(TEXT[10:]), 18)


def test_decoders_of_one_context_have_their_own_caches_on_any_thread(context):
    def read(start):
        decoder = qe.Decoder(context)
        decoder.feed(TEXT[:start])
        return [decoder.feed(token) for token in TEXT[start:]][-1]

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for logits in pool.map(read, (1, 5, 9)):
            assert_follows(logits, 18)


def test_other_models_and_later_versions_are_refused(sim):
    def with_input(name):
        graphs = [qe.GraphBuilder("prefill"), qe.GraphBuilder("decode")]
        for b in graphs:
            b.output(b.op("Relu", [b.input(name, (4,), "float32")], (4,), name="logits"))
        return qe.compile(graphs)

    for given, error, said in (
        (FILE, TypeError, "takes a Context"),
        (sim, ValueError, "has the graphs"),
        (with_input("x"), ValueError, "not from compile_decoder"),
        (with_input("tokens_v2"), ValueError, "version 2 of our format"),
    ):
        with pytest.raises(error, match=said):
            qe.Decoder(given)


@in_child(quiet=True)
def test_the_file_runs_with_neither_torch_nor_transformers_nor_onnx():
    sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "onnx_ir", "onnxruntime"]))
    assert not any(name.startswith(("torch.", "transformers.")) for name in sys.modules)
    decoder = qe.Decoder(qe.load(FILE))
    assert_follows(decoder.feed(TEXT[:17]), 17)
    assert_follows(decoder.feed(TEXT[17]), 18)
    with pytest.raises(ImportError, match="pip install torch onnxscript transformers"):
        qe.compile_decoder(None)


@pytest.mark.needs("signals")
@in_child(quiet=True)
def test_an_interrupted_feed_adds_all_of_its_tokens_or_none():
    decoder = qe.Decoder(qe.load(FILE, "sim"))
    decoder.feed(TEXT[:3])

    def work():
        decoder.truncate(3)
        decoder.feed(TEXT[3:8])

    for seed in range(4):
        storm(work, 1, seed)
        assert decoder.length in (3, 8)
        assert_follows(decoder.feed(TEXT[decoder.length : 9]), 9)
