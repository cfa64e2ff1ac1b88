"""A model on a backend: its QNN contexts, their registrations, and the gate around them."""

import atexit
import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, TypeVarTuple

from numpy.typing import NDArray

import sharedmem as sm
from sharedmem import runtime
from sharedmem.runtime import events

from .. import _core
from .._model.binary_info import BinaryInfo
from .._model.init_context import InitContext
from .._model.plan import GraphPlan, Model, NpuPart, chosen_graphs
from .._model.specs import TensorSpec
from .._qnn.backend import Backend, Group
from .._qnn.context import QnnContext, form_of
from .._qnn.memory import Form, Place, plain_place
from .._qnn.system import read_info
from .._storage.blob import Blob
from .._weak import WeakSet
from . import routes
from .registrations import MOST_AHEAD, Places, Registrations, claim
from .reporting import Reporter

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

_models: WeakSet["LoadedModel"] = WeakSet()


@dataclasses.dataclass(frozen=True, eq=False)
class LoadedBinary:
    context: QnnContext
    registrations: Registrations
    # What its graphs would register an array of this shape and dtype as. Only they know a quantized tensor's type.
    forms: dict[tuple[tuple[int, ...], Any], Form] = dataclasses.field(default_factory=dict)


def _why_no_handles(backend: Backend) -> str:
    if os.environ.get("QNN_EXEC_REGISTER", "").strip().lower() in ("0", "false", "no", "off"):
        return routes.TURNED_OFF
    return "" if backend.takes_handles else routes.NO_HANDLES


def _read(binary: Blob, backend: Backend) -> tuple[Blob, Blob, BinaryInfo]:
    """What to load for this binary, its bytes, and its info. The file is read once, so all three agree."""
    contents = binary.in_memory()
    info = read_info(contents, backend.path)
    if info.backend_id != backend.api.backend_id:
        raise ValueError(
            f"{binary.label} was compiled for another backend (QNN id {info.backend_id}) than {backend.name} "
            f"(id {backend.api.backend_id}): load it with the backend that compiled it"
        )
    if (loadable := backend.loadable(binary, info)) is not binary:
        contents = loadable.in_memory()
        info = dataclasses.replace(info, graphs=read_info(contents, backend.path).graphs)
    return loadable, contents, info


class LoadedModel(_core.Finalized):
    """A context and its graphs refer to this, and it to none of them. Nothing global keeps it alive."""

    _is_closed = True  # Until there is something to close.

    def __init__(self, backend: Backend, model: Model, init: InitContext, group: Group) -> None:
        start = events.now()
        self.backend, self.gate, self.why_no_handles = backend, group.gate, _why_no_handles(backend)
        self.takes_handles, self.has_warned_of_refusal = not self.why_no_handles, False
        self.reporter = Reporter(backend.description, init.tracer)
        self._allocator = init.allocator or sm.Buffer
        self._descriptions_seen = 0
        # The block's serial for each address and size that the user asked to have registered, handle or not.
        self._asked_ahead: collections.OrderedDict[tuple[int, int], int] = collections.OrderedDict()
        read = [_read(binary, backend) for binary in model.binaries]
        self.infos = [info for _, _, info in read]
        self.all_plans = plans = model.plans(self.infos)
        chosen = set(chosen_graphs([plan.name for plan in plans], init.method_name))
        self.plans = {plan.name: plan for plan in plans if plan.name in chosen}
        self._usable = [plan for plan in self.plans.values() if not plan.problem(self.infos)]
        for plan in self._usable:
            plan.check(self.infos)
        self.binaries: dict[int, LoadedBinary] = {}
        self._is_closed = False
        _models.add(self)
        try:
            self.locked(self._load, read, group, start)
        except BaseException:
            # The traceback may live on, and should not keep the DSP's memory.
            self.close()
            raise

    def _load(self, read: Sequence[tuple[Blob, Blob, BinaryInfo]], group: Group, start: int) -> None:
        for position, (binary, contents, info) in enumerate(read):
            parts = [
                (plan, part)
                for plan in self._usable
                for part in plan.parts
                if isinstance(part, NpuPart) and part.binary == position
            ]
            if not parts:
                continue
            names = list(dict.fromkeys(part.graph for _, part in parts))
            context = QnnContext(self.backend, binary, info, names, group)
            loaded = self.binaries[position] = LoadedBinary(context, Registrations(context, self.reporter.record))
            context.load(contents)
            for plan, part in parts:
                loaded.forms.update(_forms_of(plan, part, info))
            self.reporter.record("load", start, binary.nbytes, 1, binary.label)
        self.register_described_tensors()

    @property
    def closed(self) -> bool:
        # Exit closes the contexts directly.
        return self._is_closed or any(binary.context.native.closed for binary in self.binaries.values())

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("the context is closed: load the model again, and use it inside the `with` block")

    def locked(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Call `work` inside the gate."""
        try:
            return self.gate.call(work, *arguments)
        finally:
            self.reporter.send()

    def make_ready(self) -> None:
        """Needs the gate."""
        self.check_open()
        for binary in self.binaries.values():
            binary.context.load()

    def new_buffer(self, nbytes: int) -> sm.Buffer:
        """Memory that lives as long as the model, or as one of its bindings."""
        buffer = self._allocator(nbytes)
        if not isinstance(buffer, sm.Buffer):
            raise TypeError(f"the allocator must return an sm.Buffer, not a {type(buffer).__name__}")
        return buffer

    def new_array(self, spec: TensorSpec) -> NDArray[Any]:
        array = self.new_buffer(spec.nbytes).tensor(spec.shape, spec.dtype).numpy()
        array.fill(0)
        return array

    def register(self, wanted: Sequence[Place], only_if_useful: bool = False) -> None:
        """Register ahead of use. Needs the gate."""
        self.make_ready()
        for binary in self.binaries.values() if self.takes_handles else ():
            places: Places = {}
            for place in wanted:
                form = binary.forms.get((place.array.shape, place.array.dtype))
                if not only_if_useful or (form and place.lease.address not in binary.registrations):
                    claim(places, place._replace(form=form or place.form))
            binary.registrations.acquire(places, ahead=True, insist=not only_if_useful)
        self._asked_ahead.update(((lease.address, lease.nbytes), lease.serial) for _, lease, _ in wanted)
        while len(self._asked_ahead) > 2 * MOST_AHEAD:
            self._asked_ahead.popitem(last=False)

    def was_asked_ahead(self, array: NDArray[Any]) -> bool:
        """Whether this very array was given to `register`, and not just an earlier one in its place."""
        lease = runtime.lease_of(array, "an output")
        return lease is not None and self._asked_ahead.get((lease.address, lease.nbytes)) == lease.serial

    def register_described_tensors(self) -> None:
        """Register what `add_custom_mem_tensor_info` has described, if a graph here could use it. Needs the gate."""
        self._descriptions_seen, infos = runtime.described_tensors(self._descriptions_seen)
        if infos:
            self.register(list(self._places_of(infos)), only_if_useful=True)

    def _places_of(self, infos: Iterable[sm.CustomMemTensorInfo]) -> Iterable[Place]:
        for info in infos:
            if any((info.shape, info.dtype) in binary.forms for binary in self.binaries.values()):
                try:
                    yield plain_place(array_of(info))
                except ValueError:
                    continue  # Another thread has just freed it.

    def close(self) -> None:
        """Waits for the gate, unless this thread is inside one. A forked child leaves everything alone."""
        if self.gate.can_wait:
            self.locked(self._close)
        else:
            self.gate.call_when_free(self._close)
        self._is_closed = True

    def _finalize(self) -> None:
        """Dropped contexts free themselves. Closing them here only lets listeners hear of it."""
        if not self._is_closed and self.reporter.has_listeners:
            self.gate.call_when_free(self._close)
            if self.gate.can_wait:
                self.reporter.send()

    def _close(self) -> None:
        self._is_closed = True
        for binary in self.binaries.values():
            try:
                binary.registrations.drop_all()
            finally:
                binary.context.close()

    def drop_regions(self, regions: list[int], wait: bool) -> None:
        for binary in list(self.binaries.values()):
            if not binary.registrations.holds_any(regions):
                continue
            if wait and self.gate.can_wait:
                self.gate.call(_drop_retired, binary.registrations)
            else:
                self.gate.call_when_free(functools.partial(_drop_retired, binary.registrations))
            if self.gate.can_wait:
                self.reporter.send()


def array_of(info: sm.CustomMemTensorInfo) -> NDArray[Any]:
    return sm.Buffer.from_address(info.tensor_addr).tensor(info.shape, info.dtype).numpy()


def _forms_of(plan: GraphPlan, part: NpuPart, info: BinaryInfo) -> Iterable[tuple[tuple[tuple[int, ...], Any], Form]]:
    specs = {spec.name: spec for spec in (*plan.inputs, *plan.outputs)}
    for name, port in part.ports(info):
        if spec := specs.get(name):
            yield (spec.shape, spec.dtype), form_of(port)


def _drop_retired(registrations: Registrations) -> None:
    # Asked again, because a new region may have one of the old addresses by the time the gate opens.
    registrations.drop_regions(runtime.retired_regions())


@atexit.register
def _close_all() -> None:
    """A daemon thread must not be inside a part when the interpreter goes, even in a model that has no QNN context."""
    for model in _models:
        model.close()


def _drop_retired_everywhere(wait: bool) -> None:
    if regions := runtime.retired_regions():
        for model in _models:
            model.drop_regions(regions, wait)


runtime.on_retirement(_drop_retired_everywhere)
