"""Seeded damage to the parts of model files that we parse ourselves. Each gives a plan or a ValueError."""

import collections
import functools
import os
import random
import struct
import zipfile

import pytest
from litert_files import BINARIES_START, tflite
from support import MIB, SAMPLES, sparse_file

import qnn_exec as qe
from qnn_exec._compiler.request import Request
from qnn_exec._formats import dlc, table
from qnn_exec._qnn import libraries
from qnn_exec._qnn.system import read_info
from qnn_exec._storage import blob
from qnn_exec._storage.blob import Blob
from qnn_exec._storage.kinds import kind_of

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
ODD_WORDS = [0, 1, 4, 0xFFFF, 0x10000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFC, 0xFFFFFFFF]


def damaged(data, tables_nbytes, generator):
    data = bytearray(data)
    if generator.random() < 0.1:
        return bytes(data[: generator.randrange(12, len(data))])
    for _ in range(generator.choice([1, 1, 2, 8])):
        position = generator.randrange(tables_nbytes - 4)
        if generator.random() < 0.5:
            data[position] = generator.choice([generator.randrange(256), generator.randrange(8)])
        else:
            struct.pack_into("<I", data, position & ~3, generator.choice(ODD_WORDS))
    return bytes(data)


def fuzz(data, tables_nbytes):
    """QNN's own parser sees only the sound file: the damaged ones are planned over what it said."""
    sound = Blob.of(data)
    kind = table.FORMATS[kind_of(sound)]
    infos = [read_info(binary, libraries.find_backend("htp")) for binary in kind.open_model(sound, Request()).binaries]
    generator, outcomes = random.Random(tables_nbytes), collections.Counter()
    for _ in range(ROUNDS):
        try:
            model = kind.open_model(Blob.of(damaged(data, tables_nbytes, generator), "the sample"), Request())
            plans = model.plans((infos * len(model.binaries))[: len(model.binaries)])
        except ValueError as error:
            assert "the sample" in str(error)
            outcomes["refused"] += 1
            continue
        outcomes["planned"] += 1
        for plan in plans:
            sizes = {spec.name: spec.nbytes for spec in (*plan.inputs, *plan.outputs, *plan.intermediates)}
            sizes.update((name, array.nbytes) for name, array in plan.constants.items())
            for part in plan.parts:
                graph = infos[part.binary % len(infos)].graphs[part.graph]
                assert all(sizes[part.inputs[port.spec.name]] == port.spec.nbytes for port in graph.inputs)
                assert all(sizes[part.outputs[port.spec.name]] == port.spec.nbytes for port in graph.outputs)
    assert min(outcomes["refused"], outcomes["planned"]) > ROUNDS // 20


def small_tflite(binary):
    return tflite(binary, [(name, (8, 8), "float32") for name in "aby"], [0, 1], [2], [("main", [0, 1], [2])])


@pytest.mark.parametrize("name", ["orders", "methods", "named", "chained", "state", "state-outside"])
def test_a_damaged_pte(name):
    data = (SAMPLES / f"{name}.pte").read_bytes()
    fuzz(data, int.from_bytes(data[24:32], "little") + 24)


def test_a_damaged_tflite(adder_file):
    data = small_tflite(adder_file.read_bytes())
    fuzz(data, len(data[:BINARIES_START].rstrip(b"\0")))


def test_a_damaged_dlc_archive(adder_file, monkeypatch):
    monkeypatch.setattr(dlc, "dlc_binary", lambda *arguments, **options: (Blob.open(adder_file), {}))
    data = (SAMPLES / "layers.dlc").read_bytes()
    fuzz(data, len(data))


@pytest.mark.parametrize("seed", range(3))
def test_a_dlc_whose_model_is_damaged(seed):
    data = bytearray((SAMPLES / "layers.dlc").read_bytes())
    start = zipfile.ZipFile(SAMPLES / "layers.dlc").getinfo("model").header_offset + 100 + 300 * seed
    data[start : start + 400] = random.Random(seed).randbytes(400)
    with pytest.raises(ValueError, match="damaged DLC"):
        qe.load(bytes(data))


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, fill = [], blob._File.fill

    def counting(file, target, offset):
        sizes.append(len(target))
        return fill(file, target, offset)

    monkeypatch.setattr(blob._File, "fill", counting)
    return functools.partial(sum, sizes)


def endless_tables(mark):
    """A flatbuffer whose every table has, in every field, a list of 60,000 times the next table."""
    count, data = 60_000, bytearray(struct.pack("<I4s", 40, mark) + struct.pack("<16H", 32, 8, *[4] * 14))
    for _ in range(4):
        data += struct.pack(f"<iII{count}I", len(data) - 8, 4, count, *range(4 * count, 0, -4))
    return bytes(data)


SIZE = 8 << 30
DLC_START = (SAMPLES / "layers.dlc").read_bytes()[:100]
OVERSIZED = {
    "ExecuTorch program of zeros": (b"\x10\0\0\0ET12", b""),
    "LiteRT model of zeros": (b"\x10\0\0\0TFL3", b""),
    "ExecuTorch program of endless tables": (endless_tables(b"ET12"), b""),
    "LiteRT model of endless tables": (endless_tables(b"TFL3"), b""),
    "DLC of zeros": (DLC_START, b""),
    "DLC that is all directory": (DLC_START, struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 9, 9, 2**32 - 2, 0, 0)),
    "GGUF": (b"GGUF", b""),
}


@pytest.mark.parametrize("case", OVERSIZED)
def test_an_oversized_file_is_refused_unread(case, tmp_path, bytes_read):
    start, end = OVERSIZED[case]
    path = sparse_file(tmp_path / "model", start, SIZE, end)
    with pytest.raises(ValueError, match=case.split()[0]):
        qe.load(path)
    assert 0 < bytes_read() < 20 * MIB
