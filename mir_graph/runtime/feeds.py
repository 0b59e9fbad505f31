"""The tokens that a step is given: their checks, and their division into launches."""

from collections.abc import Iterator
from typing import Any, TypeGuard

import numpy as np

from mir_graph.backends import dlpack
from mir_graph.backends.base import Backend, Buffer
from mir_graph.errors import UsageError
from mir_graph.runtime.spans import span_start
from mir_graph.runtime.track import Feed


def is_one_id(given: Any, vocab: int) -> TypeGuard[list[int]]:
    """Whether `given` is the form that needs no further check."""
    is_single = type(given) is list and len(given) == 1
    return is_single and type(given[0]) is int and 0 <= given[0] < vocab


def checked_ids(given: Any, vocab: int) -> list[int]:
    if is_one_id(given, vocab):
        return given
    try:
        ids = np.atleast_1d(np.asarray(given))
    except (ValueError, TypeError):
        ids = np.array([None])
    if not ids.size:
        raise UsageError("a sequence was given no tokens")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise UsageError(f"tokens must be a flat list of integer ids, not {given!r:.80}")
    if (wrong := ids[(ids < 0) | (ids >= vocab)]).size:
        raise UsageError(f"token id {wrong[0]} is outside the vocabulary of {vocab}")
    checked: list[int] = ids.tolist()
    return checked


def checked_tokens(backend: Backend, given: Any, vocab: int) -> list[int] | Buffer:
    """Ids from the host, or an array on the GPU that holds them."""
    if not hasattr(given, "__dlpack_device__") or given.__dlpack_device__()[0] != dlpack.CUDA:
        return checked_ids(given, vocab)
    source = dlpack.adopt(backend, "the tokens", given)
    is_flat = all(size == 1 for size in source.shape[:-1]) and 0 not in source.shape
    if source.dtype not in ("int32", "int64") or not is_flat:
        raise UsageError(
            "an array on the GPU gives a row of int32 or int64 tokens, not "
            f"{source.dtype}{list(source.shape)}"
        )
    return source


def cut_into_launches(feeds: list[Feed], most: int) -> Iterator[tuple[list[Feed], int, int]]:
    """Runs of up to `most` tokens, each with the index of its first sequence and first token.

    No span is cut, and none is longer than `most`.
    """
    part: list[Feed] = []
    first_sequence = first_token = taken = 0
    for index, (track, past, tokens) in enumerate(feeds):
        start = 0
        while start < len(tokens):
            if not part:
                first_sequence = index
            end = span_start(tokens, min(len(tokens), start + most - taken))
            if end > start:
                part.append((track, past + start, tokens[start:end]))
                start, taken = end, taken + end - start
            if start < len(tokens):
                yield part, first_sequence, first_token
                part, first_token, taken = [], first_token + taken, 0
    yield part, first_sequence, first_token
