"""Writing a compiled model."""

from collections.abc import Sequence

from .._model.binary_info import BinaryInfo
from .._model.plan import GraphPlan, Model
from .._storage.atomic import PathLike


def save(model: Model, plans: Sequence[GraphPlan], infos: Sequence[BinaryInfo], path: PathLike) -> None:
    (binary,) = model.binaries
    binary.save(path)
