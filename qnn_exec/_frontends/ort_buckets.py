"""The sizes that a session pads its feeds to."""

import bisect
import itertools
import operator
from collections.abc import Iterable, Mapping

from .ort_interface import Interface, Shapes

# A size for each dimension that has buckets.
Lengths = Mapping[str, int]


def _sorted_sizes(name: str, given: object) -> tuple[int, ...]:
    sizes = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else None
    if sizes is None or any(isinstance(size, bool) or not hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"the buckets of {name!r} must be a list of integers, not {given!r}")
    if not sizes or min(sizes) < 1:
        raise ValueError(f"the buckets of {name!r} must be one or more sizes of at least 1, not {sizes}")
    return tuple(sorted(set(map(operator.index, sizes))))


def described(lengths: Lengths) -> str:
    return ", ".join(f"{name}={size}" for name, size in lengths.items())


class Buckets:
    """The sizes of some named dimensions. Each combination of them is a bucket."""

    def __init__(self, given: Mapping[str, Iterable[int]], interface: Interface) -> None:
        if not isinstance(given, Mapping):
            raise TypeError(f"buckets maps dimensions' names to lists of sizes, and is not a {type(given).__name__}")
        self._declared = [argument.shape for argument in interface.inputs.values()]
        dynamic = list(dict.fromkeys(dim for shape in self._declared for dim in shape if not isinstance(dim, int)))
        names = [dim for dim in dynamic if dim is not None]
        if unknown := [name for name in given if name not in names]:
            raise ValueError(f"buckets names {unknown[0]!r}, but the dynamic dimensions of the inputs are {names}")
        for name in interface.inputs:
            if interface.dtypes[name] is None or name not in interface.ranked:
                raise ValueError(f"buckets need every input to be a tensor of numbers of a known rank, unlike {name!r}")
        self._sizes = {name: _sorted_sizes(name, sizes) for name, sizes in given.items()}
        self.other_dimensions = [dim or "?" for dim in dynamic if dim not in given]

    def combinations(self) -> list[Lengths]:
        return [dict(zip(self._sizes, sizes, strict=True)) for sizes in itertools.product(*self._sizes.values())]

    def shapes(self, lengths: Lengths) -> Shapes:
        """Return the inputs' shapes at these lengths, with any other dynamic dimension at 1."""
        return tuple(
            tuple(dim if isinstance(dim, int) else lengths.get(dim or "", 1) for dim in shape)
            for shape in self._declared
        )

    def lengths_in(self, shapes: Shapes) -> Lengths | None:
        """Return a feed's lengths. None if one is 0, is past its last bucket, or differs between two inputs."""
        lengths: dict[str, int] = {}
        for dim, size in zip(itertools.chain(*self._declared), itertools.chain(*shapes), strict=True):
            has_buckets = isinstance(dim, str) and dim in self._sizes
            if has_buckets and (
                lengths.setdefault(str(dim), size) != size or not 0 < size <= self._sizes[str(dim)][-1]
            ):
                return None
        return lengths

    def bucket_of(self, lengths: Lengths) -> Lengths:
        return {name: sizes[bisect.bisect_left(sizes, lengths[name])] for name, sizes in self._sizes.items()}

    def padded(self, shapes: Shapes, bucket: Lengths) -> Shapes:
        return tuple(
            tuple(bucket.get(dim, size) if isinstance(dim, str) else size for dim, size in zip(*pair, strict=True))
            for pair in zip(self._declared, shapes, strict=True)
        )

    def lengths_to_try(self, bucket: Lengths) -> list[Lengths]:
        """Return lengths that are padded to a bucket: the shortest, odd and even, the longest, and each one alone."""
        shortest = {name: max((0, *(s for s in self._sizes[name] if s < size))) + 1 for name, size in bucket.items()}
        tried = [
            shortest,
            {name: min(size + 1, bucket[name]) for name, size in shortest.items()},
            {name: max(size, bucket[name] - 1) for name, size in shortest.items()},
            *({**bucket, name: size} for name, size in shortest.items()),
        ]
        return [each for position, each in enumerate(tried) if each != bucket and each not in tried[:position]]
