"""What a kind of model file must be able to do, and what it is told."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from .._model.init_context import InitContext
from .._model.plan import Model
from .._qnn import backends
from .._qnn.backend import Backend
from .._storage.atomic import PathLike
from .._storage.blob import Blob


@dataclasses.dataclass(frozen=True)
class Request:
    """What the caller wants of a model. A file that holds its binaries ready-made needs little of it."""

    backend_name: PathLike = "htp"
    init: InitContext = dataclasses.field(default_factory=InitContext)
    soc: str | int | None = None
    # For an ONNX model that has to be compiled. With None, such a model is refused.
    shapes: Mapping[str, Any] | None = None
    # Keywords for the compiler, such as `cache` and `vtcm_mb`.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def backend(self) -> Backend:
        """Starts it, which merely describing a file should not."""
        return backends.get(self.backend_name)


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    # Looks at the content, and reads little of it.
    recognises: Callable[[Blob], bool]
    # What `qnn-exec inspect` shows. It compiles nothing, and may give a more exact "kind" than `name`.
    describe: Callable[[Blob, Request], dict[str, Any]]
    open: Callable[[Blob, Request], Model]
