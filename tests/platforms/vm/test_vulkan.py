"""Runs only in the VM of `make test-vm`, where lavapipe can import a dma-buf."""

import runpy

import pytest
from support import PROJECT

import sharedmem as sm


@pytest.mark.parametrize("provider", ["dma_heap", "rpcmem"])
def test_vulkan_writes_an_array_through_its_dma_buf(provider, live, capsys):
    sm.configure(provider=provider)
    runpy.run_path(str(PROJECT / "examples/vulkan_dma_buf.py"), run_name="__main__")
    assert (
        capsys.readouterr().out == "the GPU wrote the target: True\nanother array in the same fd is untouched: True\n"
    )
