import os
from pathlib import Path

from child import run_child
from graphs import adder

from qnn_exec._compiler import compose, context_writer
from qnn_exec._model.options import CompileOptions
from qnn_exec._qnn import abi, backends, socs, system
from qnn_exec._storage.blob import Blob


def test_the_table_agrees_with_qnns_compiler(tmp_path):
    """The compiler keeps its SoC as global state, so each gets a forked process."""

    def child():
        def htp_of(pointer):
            return abi.ffi.cast("uint32_t *", abi.ffi.cast("binary_info_v3 *", pointer).metadata)[1]

        system.parse_info = htp_of
        for soc in socs.SOCS:
            if not os.fork():
                backend, path = backends.get("htp"), Path("model.bin")
                writer = context_writer.ContextWriter(backend, soc.number, CompileOptions())
                ((_, _, _, refusal, *_),) = compose.verdicts(writer, [adder()._definition()])
                compose.add_graphs(writer, [adder(dtype="int32")._definition()], len)
                path.write_bytes(writer.binary())
                found = (soc.number, system.read_info(Blob.open(path), backend.path), not refusal)
                os._exit(found != soc[:3])
            assert os.wait()[1] == 0, soc

    run_child(child, cwd=tmp_path)
