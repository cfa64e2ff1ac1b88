"""Runs the graphs of `compile_decoder`. It needs neither torch nor transformers."""

import operator
import re
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sharedmem.runtime import as_numpy, events

from .._run.binding import Binding
from .._run.context import Context
from .._run.graph import Graph
from .._run.reasons import KEPT

# A context binary has no field for a version, so it is in an input's name. The manual gives the format.
VERSION = 1
TOKENS = f"tokens_v{VERSION}"
GRAPHS = ("prefill", "decode")


def _cache_of(graph: Graph) -> dict[str, str]:
    """Return each cache's name with its slot's, or raise if the graph is not in this release's format."""
    for name in graph.inputs:
        if (found := re.fullmatch(r"tokens_v(\d+)", name)) and int(found[1]) > VERSION:
            raise ValueError(f"the decoder was saved in version {found[1]} of our format: upgrade qnn-sharedmem")
    cache = {name: f"new_{name}" for name in graph.inputs if re.fullmatch(r"(keys|values)_\d+", name)}
    if not cache or graph.inputs.keys() != {TOKENS, "start", "last", *cache} or "logits" not in graph.outputs:
        raise ValueError(f"graph {graph.name!r} is not from compile_decoder: its inputs and outputs are others")
    return cache


class Decoder:
    """A language model with a cache of its own, which holds the tokens that it has been fed.

    Any thread may use it, and calls take turns. Several decoders may use one context.

    Args:
        context: From `compile_decoder`, or from `load` of a file that such a context saved.
    """

    def __init__(self, context: Context) -> None:
        if not isinstance(context, Context):
            raise TypeError(f"Decoder takes a Context, not a {type(context).__name__}: see qe.compile_decoder")
        if not set(GRAPHS) <= set(context.graph_names):
            raise ValueError(f"a decoder has the graphs {list(GRAPHS)}, and not {context.graph_names}")
        prefill, decode = map(context.graph, GRAPHS)
        cache = _cache_of(prefill)
        _cache_of(decode)
        self._prefill = prefill.bind(append=cache)
        self._decode = decode.bind(append=self._prefill)
        (self._chunk,), (self._vocabulary,) = prefill.inputs[TOKENS].shape, prefill.outputs["logits"].shape
        self._max_length: int = prefill.inputs[next(iter(cache))].shape[2]
        # The cache's own length also counts padding, and the runs of a feed that did not end.
        self._length = 0
        self._lock = threading.RLock()

    @property
    def length(self) -> int:
        """The number of tokens in the cache."""
        return self._length

    @property
    def max_length(self) -> int:
        """The number of tokens that the cache can hold."""
        return self._max_length

    def feed(self, tokens: Any) -> NDArray[np.float32]:
        """Add tokens to the cache. After an error or an interrupt, it has either all of them or none.

        Args:
            tokens: One id, or any number of them as a list, array or tensor. A batch of one is taken too.

        Returns:
            The scores of the token that would follow, as a new vector of logits.

        Raises:
            ValueError: There is no token, an id is not in the vocabulary, or the tokens do not fit the cache.
        """
        ids = self._checked_ids(tokens)
        with self._lock:
            start = self._length
            if start + len(ids) > self._max_length:
                raise ValueError(
                    f"the cache is full: it holds {start} of {self._max_length} tokens, and cannot take {len(ids)} "
                    "more. Truncate it, or compile with a larger max_length"
                )
            done = 0
            while done < len(ids):
                # A padded chunk must fit too, so the cache's last few positions are filled one by one.
                is_chunk = len(ids) - done > 1 and start + done + self._chunk <= self._max_length
                step, count = (self._prefill, self._chunk) if is_chunk else (self._decode, 1)
                self._run(step, ids[done : done + count], start + done)
                done += count
            logits = self._copy_of_logits(step)
            self._length = start + len(ids)
        return logits

    def truncate(self, length: int) -> None:
        """Keep only the first `length` tokens, so that the next `feed` follows them. Nothing is copied."""
        with self._lock:
            if not 0 <= operator.index(length) <= self._length:
                raise ValueError(f"length must be from 0 to the {self._length} tokens in the cache, not {length}")
            self._length = operator.index(length)

    def __repr__(self) -> str:
        return f"<Decoder with {self._length} of {self._max_length} tokens>"

    def __reduce__(self) -> Any:
        raise TypeError("a decoder cannot be pickled or copied: make another, and feed it the same tokens")

    def _checked_ids(self, tokens: Any) -> list[int]:
        array = as_numpy(tokens)
        if not array.size:
            raise ValueError("feed needs at least one token")
        if array.dtype.kind not in "iu":
            raise TypeError(f"feed takes the integer ids that a tokenizer gives, not {tokens!r:.60}")
        if array.ndim > 1 and array.shape[-1] != array.size:
            raise ValueError(f"a decoder holds one sequence, but the tokens have shape {array.shape}")
        ids: list[int] = array.ravel().tolist()
        for extreme in (min(ids), max(ids)):
            if not 0 <= extreme < self._vocabulary:
                raise ValueError(f"token {extreme} is out of range: the model's ids are 0 to {self._vocabulary - 1}")
        return ids

    @staticmethod
    def _copy_of_logits(step: Binding) -> NDArray[np.float32]:
        start, logits = events.now(), step.outputs["logits"].copy()
        if step._model.has_listeners:
            events.emit(step._runners[0].copy_event(start, "logits", logits.nbytes, KEPT), step._model.tracer)
        return logits

    @staticmethod
    def _run(step: Binding, ids: list[int], start: int) -> None:
        inputs = step.inputs
        # What is left of earlier tokens pads a short chunk. No token attends to a later one.
        inputs[TOKENS][: len(ids)] = ids
        inputs["start"][0], inputs["last"][0], step.length = start, len(ids) - 1, start
        step.run()
