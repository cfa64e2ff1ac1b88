"""Compiles and runs chains in a child process, so that a crash is only a verdict."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import warnings

import numpy as np
from chains import QUANTIZING, model_of
from judge import difference

# A chain is rescued if the compiler crashes on a node, which then runs on the CPU, and the results are right.
RIGHT, RESCUED, WRONG, FAILED, CRASHED, HUNG = KINDS = "right", "rescued", "wrong", "failed", "crashed", "hung"
GOOD = (RIGHT, RESCUED)
_MOST_SECONDS = 90


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`on_npu` and `on_cpu` count nodes. A node with any of its work on the CPU counts there."""

    kind: str
    detail: str = ""
    on_npu: int = 0
    on_cpu: int = 0


def _serve(connection):
    from warm_compiler import warm_compiler

    import qnn_exec as qe
    from qnn_exec._compiler import crashes

    def noting_the_culprit(*arguments, find=crashes._with_culprit):
        source = find(*arguments)
        crashing.update(source.crashing if source else ())
        return source

    crashes._with_culprit, crashing = noting_the_culprit, set()
    os.setpgid(0, 0)
    warnings.simplefilter("ignore")
    with warm_compiler(lambda: left_out, keeps_small_parts=True):  # On the CPU, their faults would be hidden.
        while True:
            model, inputs, left_out = connection.recv()
            crashing.clear()
            try:
                with qe.compile_onnx(model, cpu_fallback=True, cache=False) as context:
                    graph = context.graph()
                    results = {name: np.array(value) for name, value in graph.run(inputs).items()}
                    connection.send((results, [(part.device, part.nodes) for part in graph.parts], crashing))
            except Exception as error:
                kind = CRASHED if "compiler crashed" in str(error) else FAILED
                connection.send(Verdict(kind, f"{type(error).__name__}: {error}"))


def _verdict(chain, results, parts, crashing):
    names = {node.name for node in chain.nodes if node.op_type not in QUANTIZING}
    on_npu, on_cpu = (
        names.intersection(label.split()[0] for device, labels in parts if device == wanted for label in labels)
        for wanted in ("npu", "cpu")
    )
    problem, culprits = difference(chain, results), ", ".join(n.name for n in chain.nodes if n.name in crashing)
    kind = WRONG if problem else RESCUED if culprits else RIGHT
    return Verdict(kind, problem or culprits, len(on_npu - on_cpu), len(on_cpu))


class Runner:
    """Keeps one child for as long as that lives. `without_rule` names a rule to leave out."""

    def __init__(self):
        self._child, self.without_rule = None, ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._child:
            self._stop()

    def _stop(self):
        child, self._child = self._child, None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # With its compiler, which may hang.
        child.kill()
        child.join()
        self._connection.close()
        return child.exitcode

    def _ask(self, model, inputs):
        if not self._child:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["onnx", "onnxruntime", "qnn_exec"])  # So that a crash costs little.
            self._connection, theirs = context.Pipe()
            self._child = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._child.start()
            theirs.close()
        try:
            self._connection.send((model.SerializeToString(), inputs, self.without_rule))
            if self._connection.poll(_MOST_SECONDS):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            return Verdict(CRASHED, f"the process that ran it ended with {self._stop()}")
        self._stop()
        return Verdict(HUNG, f"no result within {_MOST_SECONDS} s")

    def judge(self, *chains):
        """Returns a verdict for each chain. They share one model, which costs less, unless that cannot be run."""
        inputs = {name: value for chain in chains for name, value in chain.inputs.items()}
        reply = self._ask(model_of(chains), inputs)
        if not isinstance(reply, Verdict):
            return [_verdict(chain, *reply) for chain in chains]
        if len(chains) == 1:
            return [reply]
        verdicts = [verdict for chain in chains for verdict in self.judge(chain)]
        if all(verdict.kind in (*GOOD, WRONG) for verdict in verdicts):
            verdicts[0] = Verdict(reply.kind, f"only beside the rest of its batch: {reply.detail}")
        return verdicts
