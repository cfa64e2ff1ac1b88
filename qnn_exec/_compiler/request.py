"""What a caller wants of a model."""

import dataclasses

from .._model.init_context import InitContext
from .._model.options import CompileOptions
from .._qnn import backends
from .._qnn.backend import Backend
from .._storage.atomic import PathLike


@dataclasses.dataclass(frozen=True)
class Request:
    """Where a model is to run, and how to compile it. A file that holds its binaries ready needs little of this."""

    backend_name: PathLike = "htp"
    init: InitContext = dataclasses.field(default_factory=InitContext)
    soc: str | int | None = None
    options: CompileOptions = dataclasses.field(default_factory=CompileOptions)
    # Without it, an ONNX model that has not been compiled is refused.
    compiles_onnx: bool = False

    @property
    def backend(self) -> Backend:
        """The backend, which this starts. Describing a file should not ask for it."""
        return backends.get(self.backend_name)

    @property
    def target_soc(self) -> int:
        return self.backend.target_soc(self.soc)
