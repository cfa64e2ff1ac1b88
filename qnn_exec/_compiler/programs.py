"""Compiles and checks built graphs."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from .._log import listed, warn_user
from .._model.binary_info import BinaryInfo
from .._model.builder import Definition
from .._model.plan import GraphPlan, Model, plans_of
from .._model.program import Program, with_named_data
from .._model.specs import TensorSpec
from . import compose, jobs, results
from .compilation import Compilation, weights_of
from .compose import Verdict
from .lowering import Lowering
from .request import Request


@dataclasses.dataclass(frozen=True)
class CompileProgram(jobs.Job[Path]):
    graphs: list[Definition]

    def run(self, folder: jobs.JobFolder) -> Path:
        context = self.new_context()
        compose.add_graphs(context, self.graphs, folder.report)
        return results.write(context, folder)


@dataclasses.dataclass(frozen=True)
class CheckProgram(jobs.Job[list[Verdict]]):
    graphs: list[Definition]

    def run(self, folder: jobs.JobFolder) -> list[Verdict]:
        return list(compose.verdicts(self.new_context(), self.graphs))


def program_plans(program: Program, infos: Sequence[BinaryInfo]) -> list[GraphPlan]:
    """Return a compiled program's plans, whose scalars have their shape back: its binary holds each as a vector."""
    scalars = {(graph.name, v.name) for graph in program._graphs.values() for v in graph.values if not v.shape}

    def as_built(graph: str, specs: tuple[TensorSpec, ...]) -> tuple[TensorSpec, ...]:
        return tuple(dataclasses.replace(spec, shape=()) if (graph, spec.name) in scalars else spec for spec in specs)

    return [
        dataclasses.replace(plan, inputs=as_built(plan.name, plan.inputs), outputs=as_built(plan.name, plan.outputs))
        for plan in plans_of(infos)
    ]


def warn_of_faults(graphs: Sequence[Definition], request: Request) -> None:
    """Warn of the nodes that meet a known fault which no rewrite avoids: once for each graph and cause."""
    for graph in graphs:
        lowering, by_cause = Lowering(graph, request.backend.is_htp), dict[str, list[str]]()
        for node in graph.nodes:
            for cause in lowering.of[node.outputs].warnings:
                by_cause.setdefault(cause, []).append(f"{graph.values[node.outputs[0]].name!r} ({node.op})")
        for cause, nodes in by_cause.items():
            warn_user(f"in graph {graph.name!r}, {listed(nodes)} may be wrong on the NPU: {cause}")


def compile_program(program: Program, request: Request) -> Model:
    soc = request.target_soc
    graphs = with_named_data(program._dumping(request.options.dump)._graphs.values(), request.init.named_data)
    warn_of_faults(graphs, request)
    job = CompileProgram(request.backend.path, soc, request.options, graphs)
    compilation = Compilation(request, job, lambda: Program(graphs).signature, weights=list(map(weights_of, graphs)))
    result = compilation.result()
    model = Model((compilation.loadable(result),), functools.partial(program_plans, program), is_compiled_here=True)
    return model.with_costs([results.costs_of(result)])


def check_graphs(graphs: list[Definition], request: Request) -> list[Verdict]:
    job = CheckProgram(request.backend.path, request.target_soc, request.options, graphs)
    return jobs.run(job, {}) if graphs else []
