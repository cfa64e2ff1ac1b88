import pickle
import pickletools
from pathlib import Path

from child import run_child
from support import SAMPLES

import sharedmem as sm

SAMPLE = SAMPLES / "records-v1.pickle"


def test_records_pickled_by_the_first_release_open():
    *records, error, buffer_class, arena_class = pickle.loads(SAMPLE.read_bytes())
    assert records == [
        sm.Stats("memfd", 1, 256, 512, 2048, 0, 1, 4096),
        sm.Location(3, 256, 16, 4096),
        sm.Event("run", 1, 2, 0, "script.py", 7, "graph", backend="sim"),
        sm.Copy("x", "graph", "copied", "dtype", "script.py", 7, 2, 512, 0.5),
        sm.CustomMemTensorInfo(4096, 4352, 256, 8, (2,), "float32"),
    ]
    assert (type(error), str(error), buffer_class, arena_class) == (sm.CopyError, "a copy", sm.Buffer, sm.Arena)


def test_they_open_before_the_package_is_imported():
    def child(path):
        print(pickle.loads(Path(path).read_bytes())[0].provider)

    assert run_child(child, SAMPLE).stdout == "memfd\n"


def test_new_pickles_name_only_the_package():
    again = pickle.dumps(pickle.loads(SAMPLE.read_bytes()))
    assert {text for _, text, _ in pickletools.genops(again) if "sharedmem" in str(text)} == {"sharedmem"}
