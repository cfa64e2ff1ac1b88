"""Release 0.2's pickles name the private modules of its classes. They open wherever those classes are now."""

import pickle

from support import SAMPLES

import qnn_exec as qe


def test_release_0_2s_pickles_open():
    stored = pickle.loads((SAMPLES / "public-objects-0.2.pickle").read_bytes())
    assert stored["argument"] == qe.NodeArg("x", "tensor(float)", [4]) and stored["metadata"].producer_name == "me"
    assert type(stored["report"]) is qe.VerifyReport and stored["report"].outputs["y"].ok
    assert type(stored["part"]) is qe.Part and stored["part"].device == "npu"
    assert qe.Program(stored["builder"]).signature == stored["program"].signature == stored["signature"]
    assert qe.compile([stored["model"], stored["program"]]).graph_names == ["named", "g"]
