"""Finds the nodes on which QNN's compiler crashes, and compiles again with those kept from it."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from .._log import logger
from .._onnx import files, interface
from .._onnx.converter import Source
from .._qnn.errors import QnnError
from .._storage.blob import Blob
from . import jobs
from .onnx_job import CompileOnnx

_MOST_SEARCHES = 8


def _crashes(job: CompileOnnx, name: str, on_cpu: list[str], inputs: Mapping[str, Blob]) -> bool:
    """Whether one of a job's models crashes by itself, with these nodes kept from the NPU."""
    source = job.sources[name]
    options = dataclasses.replace(source.options, cpu_fallback=True, cpu_nodes=[*source.options.cpu_nodes, *on_cpu])
    try:
        jobs.compile(
            dataclasses.replace(job, sources={name: dataclasses.replace(source, options=options)}, built=[]), inputs
        )
    except QnnError as error:
        return isinstance(error, jobs.CompilerCrash)
    return False


def _with_culprit(job: CompileOnnx, name: str, inputs: Mapping[str, Blob]) -> Source | None:
    """Bisect for the fewest leading nodes that crash the compiler, and mark the last of them. None if no node does."""
    source = job.sources[name]
    nodes = list(interface.node_names(files.read(inputs[source.file])))
    is_alone = len(job.sources) == 1 and not job.built
    if not (is_alone or _crashes(job, name, [], inputs)) or _crashes(job, name, nodes, inputs):
        return None
    sound, crashing = 0, len(nodes)
    while crashing - sound > 1:
        logger.info("looking among %d nodes of %s for one that crashes the compiler", crashing - sound, source.label)
        middle = (sound + crashing) // 2
        sound, crashing = (sound, middle) if _crashes(job, name, nodes[middle:], inputs) else (middle, crashing)
    if not nodes or nodes[sound] in source.crashing:
        return None
    return dataclasses.replace(source, crashing=(*source.crashing, nodes[sound]))


def compile_around_crashes(job: jobs.Job[Path], inputs: Mapping[str, Blob]) -> Blob:
    """Run an ONNX job. A node that crashes it counts as unsupported: it goes to the CPU, or the error names it."""
    assert isinstance(job, CompileOnnx)
    for _ in range(_MOST_SEARCHES):
        try:
            return jobs.compile(job, inputs)
        except jobs.CompilerCrash as crash:
            if crash.was_killed:  # The system does that when memory runs out, and no node is to blame.
                raise
            marked = {name: source for name in job.sources if (source := _with_culprit(job, name, inputs))}
            if not marked:
                raise
            job = dataclasses.replace(job, sources=job.sources | marked)
    return jobs.compile(job, inputs)
