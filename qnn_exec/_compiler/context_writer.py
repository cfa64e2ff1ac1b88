"""Builds one QNN context, from its first graph to its binary. Runs in the worker process.

Builders, DLCs and onnxruntime's converter all put their graphs here, so that every option means the same for
each, and so that they can share weights.
"""

from typing import Any

from .._model.cost import PartCost
from .._model.options import CompileOptions
from .._qnn import abi, costs, socs
from .._qnn.abi import Structs, ffi
from .._qnn.backend import Backend
from .._qnn.errors import LogLine, check, complaints, failure, forward_log, warn_on_failure


class ContextWriter:
    def __init__(self, backend: Backend, soc: int, options: CompileOptions) -> None:
        self.backend, self.soc, self.options = backend, soc, options
        self._structs = structs = Structs()
        sharing = structs.custom_option("htp_context_option", {"option": abi.HTP_WEIGHT_SHARING_OPTION, "enabled": 1})
        listed = structs.option_list([sharing] if options.weight_sharing and backend.is_htp else [])
        context = ffi.new("handle *")
        status = backend.api.contextCreate(backend.handle, backend.device(soc), listed, context)
        check(status, "contextCreate", f"The SoC is {self._soc_name}, and weight_sharing is {options.weight_sharing}")
        self.handle, self.has_graphs = context[0], False
        self.costs: dict[str, PartCost] = {}

    @property
    def _soc_name(self) -> str:
        return socs.name_of(self.soc)

    def keep(self, value: Any) -> Any:
        """Keep alive what QNN may still point to when it writes the binary."""
        return self._structs.keep(value)

    def create_graph(self, name: str, other_options: Any = ffi.NULL) -> Any:
        structs, options, graph = self._structs, self.options, ffi.new("handle *")
        choices: list[dict[str, Any]] = []
        if self.backend.is_htp and (vtcm_mb := options.vtcm_mb or socs.default_vtcm_mb(self.soc)):
            choices.append({"option": abi.HTP_VTCM_OPTION, "number": vtcm_mb})
        if self.backend.is_htp and options.optimization is not None:
            level = (abi.HTP_FINALIZE_LEVEL, options.optimization)
            choices.append({"option": abi.HTP_OPTIMIZATION_OPTION, "optimization": level})
        listed: list[Any] = []
        while other_options and other_options[len(listed)]:
            listed.append(other_options[len(listed)])
        listed += [structs.custom_option("htp_graph_option", choice) for choice in choices]
        status = self.backend.api.graphCreate(self.handle, structs.string(name), structs.option_list(listed), graph)
        check(
            status, "graphCreate", f"Check that SoC {self._soc_name} has an HTP, and room for vtcm_mb={options.vtcm_mb}"
        )
        self.has_graphs = True
        return graph[0]

    def check_vtcm(self, log: list[LogLine]) -> None:
        """Raise if vtcm_mb is too large. QNN only logs that, and writes a binary that the device would refuse."""
        if any("too big for hardware" in line for line in complaints(log)):
            raise ValueError(f"SoC {self._soc_name} has less VTCM than vtcm_mb={self.options.vtcm_mb}")

    def finalize(self, graph: Any, name: str) -> None:
        """Compile a graph, and keep the cost that the compiler reports."""
        backend, api, profile = self.backend, self.backend.api, ffi.new("handle *")
        if backend.is_htp:
            check(api.profileCreate(backend.handle, abi.BASIC_PROFILE, profile), "profileCreate")
            api.logSetLogLevel(backend.log, abi.LOG_INFO)
        status = api.graphFinalize(graph, profile[0], ffi.NULL)
        if backend.is_htp:
            api.logSetLogLevel(backend.log, abi.LOG_WARNINGS)
        advice = f"The graph is {name!r}, for SoC {self._soc_name}"
        if status & 0xFFFF == abi.OUT_OF_MEMORY:
            advice += (
                ". This seldom means the host's memory: an op has no implementation on that SoC, or does not fit "
                "its VTCM. Raise vtcm_mb if the SoC has more, quantize the model, or choose a newer soc"
            )
        if status:
            raise failure(status, "graphFinalize", advice)
        self.check_vtcm(log := forward_log())
        if backend.is_htp:
            if cost := costs.reported_cost(costs.profile_events(api, profile[0]), log):
                self.costs[name] = cost
            api.profileFree(profile[0])

    def free(self) -> None:
        warn_on_failure(self.backend.api.contextFree(self.handle, ffi.NULL), "contextFree")

    def binary(self) -> memoryview:
        api, size = self.backend.api, ffi.new("uint64_t *")
        check(api.contextGetBinarySize(self.handle, size), "contextGetBinarySize")
        binary = ffi.new("char[]", size[0])
        check(api.contextGetBinary(self.handle, binary, size[0], size), "contextGetBinary")
        return memoryview(ffi.buffer(binary, size[0]))
