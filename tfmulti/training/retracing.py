"""Choose the shapes to trace for, so that batches of ever new sizes need no new traces."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import tensorflow as tf

from tfmulti.aliases import Function
from tfmulti.compat.graph import open_sizes
from tfmulti.training import signatures

Specs = Sequence[tf.TypeSpec]
Kept = TypeVar("Kept")


class Traces(Generic[Kept]):
    """The traces for one kind of batch: one for the first shapes seen, then one for all others.

    Code that reads a size as a Python number gets a trace for each such size, as under tf.function.
    """

    def __init__(
        self, trace: Callable[[Specs], Function], keep: Callable[[Function, Specs], Kept]
    ) -> None:
        """`keep` makes of a new trace what is stored and returned for it."""
        self._trace, self._keep = trace, keep
        self._kept: list[tuple[Specs, Kept]] = []
        self._refused: list[Specs] = []

    def __iter__(self) -> Iterator[Kept]:
        return (kept for _, kept in self._kept)

    def of(self, specs: Specs, divided: Sequence[bool], *, varies: bool = False) -> Kept:
        """`divided` tells the batch's tensors from others, and `varies` that more sizes follow."""
        for traced, kept in self._kept:
            if all(own.is_subtype_of(has) for own, has in zip(specs, traced, strict=True)):
                return kept
        function, specs = self._new(specs, self._looser(specs, divided), varies)
        self._kept.append((specs, self._keep(function, specs)))
        return self._kept[-1][1]

    def _new(self, specs: Specs, looser: list[Specs], varies: bool) -> tuple[Function, Specs]:
        for loose in looser if self._kept or varies else ():
            if loose == list(specs) or loose in self._refused:
                continue
            failures = (TypeError, ValueError, open_sizes.OpenSizeRead)
            with contextlib.suppress(*failures), open_sizes.forbidden():
                return self._trace(loose), loose
            self._refused.append(loose)
        return self._trace(specs), specs

    def _looser(self, specs: Specs, divided: Sequence[bool]) -> list[Specs]:
        """With every size open that has varied, and then with only the batch's or only the rest."""
        columns = zip(specs, *(traced for traced, _ in self._kept), strict=True)
        seen = [signatures.covering(column, any_length=False) for column in columns]
        divided = [d and bool(spec.shape.rank) for d, spec in zip(divided, specs, strict=True)]

        def with_lengths(given: Specs, *, known: bool) -> Specs:
            return [
                signatures.with_length(spec, own.shape[0] if known else None) if is_batch else spec
                for spec, own, is_batch in zip(given, specs, divided, strict=True)
            ]

        return [
            with_lengths(seen, known=False),
            with_lengths(seen, known=True),
            with_lengths(specs, known=False),
        ]
