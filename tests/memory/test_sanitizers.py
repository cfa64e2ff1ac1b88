import platform

import pytest
from support import PROJECT, TESTS, compile_c, run

pytestmark = pytest.mark.needs("gcc")

NATIVE = PROJECT / "sharedmem" / "_native"


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_the_core_under(sanitizers, tmp_path):
    core = [source for folder in ("pool", "providers", "os") for source in (NATIVE / folder).glob("*.c")]
    core = [source for source in core if "windows" not in source.name]
    flags = [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", f"-I{NATIVE}", "-pthread"]
    program = compile_c(tmp_path / "stress", *flags, TESTS / "native" / "stress_pool.c", *core)
    # gcc 12's sanitizers cannot cope with the address randomization of new kernels.
    result = run("setarch", platform.machine(), "-R", program)
    assert (result.stdout, result.stderr) == ("0 buffers, 0 regions, 0 bytes\n", "")
