"""Where the tensors between a graph's parts lie: planned once, in one buffer, which later ones reuse."""

import dataclasses
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

import sharedmem as sm

from .._model.plan import GraphPlan
from .._model.specs import TensorSpec, has_fixed_shape, make_spec

_ALIGNMENT = 256


@dataclasses.dataclass
class _Use:
    """A tensor, the parts during which it is needed, and its offset."""

    spec: TensorSpec
    first: int  # positions of parts
    last: int
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + max(self.spec.nbytes, 1)


def _uses(plan: GraphPlan) -> list[_Use]:
    specs = {spec.name: spec for spec in plan.intermediates if has_fixed_shape(spec)}
    specs |= {name: make_spec(name, a.shape, a.dtype, None) for name, a in plan.constants.items() if a.dtype != object}
    state = {*plan.state, *plan.state.values()}
    uses: dict[str, _Use] = {}
    for position, part in enumerate(plan.parts):
        for name in {*part.inputs.values(), *part.outputs.values()} & specs.keys() - state:
            first, last = (0, len(plan.parts)) if name in plan.constants else (position, position)
            uses.setdefault(name, _Use(specs[name], first, last)).last = last
    return sorted(uses.values(), key=lambda use: (-use.spec.nbytes, use.first, use.spec.name))


def lay_out(plan: GraphPlan) -> tuple[int, list[tuple[TensorSpec, int]]]:
    """Return the buffer's size, and each tensor's offset: the lowest that is free while the tensor is needed."""
    alive: list[list[_Use]] = [[] for _ in range(len(plan.parts) + 1)]
    # An address has one registered type, so a tensor of another type starts a little further on.
    types: dict[int, object] = {}
    uses = _uses(plan)
    for use in uses:
        tensor_type = (use.spec.shape, use.spec.dtype, use.spec.quantization is None)
        parts = alive[use.first : use.last + 1]
        for taken in [*sorted({(other.offset, other.end) for part in parts for other in part}), None]:
            while types.get(use.offset, tensor_type) != tensor_type:
                use.offset += _ALIGNMENT
            if taken is None or use.end <= taken[0]:
                break
            use.offset = max(use.offset, taken[1] + -taken[1] % _ALIGNMENT)
        types[use.offset] = tensor_type
        for part in parts:
            part.append(use)
    return max((use.end for use in uses), default=0), [(use.spec, use.offset) for use in uses]


def new_workspace(plan: GraphPlan, new_buffer: Callable[[int], sm.Buffer]) -> dict[str, NDArray[Any]]:
    """Allocate a plan's intermediates and constants, and return them by name."""
    arrays = {name: value for name, value in plan.constants.items() if name not in plan.state}
    nbytes, offsets = lay_out(plan)
    if offsets:
        buffer = new_buffer(nbytes)
        for spec, offset in offsets:
            arrays[spec.name] = buffer.tensor(spec.shape, spec.dtype, offset).numpy()
            if spec.name in plan.constants:
                arrays[spec.name][...] = plan.constants[spec.name]
    return arrays
