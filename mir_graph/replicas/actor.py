"""What runs in a replica's own process."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from mir_graph.graph.tensor import HostArray
from mir_graph.runtime.jobs import Generated
from mir_graph.runtime.loading import load


class Update(NamedTuple):
    version: int
    names: frozenset[str]
    arrays: Any  # a reference into Ray's object store


class ReplicaActor:
    """Every call names the updates that it must run on, so none can meet stale weights."""

    def start(self, name: str, options: dict[str, Any]) -> int:
        """Returns `max_context`."""
        self._model, self._version = load(name, **options), 0
        self._model.wait_for_kernels()
        return self._model.max_context

    def catch_up(self, updates: list[Update]) -> None:
        for update in updates:
            if update.version > self._version:
                self._model.update_weights(ray.get(update.arrays))
                self._version = update.version

    def generate(
        self,
        updates: list[Update],
        indices: list[int],
        prompts: list[list[int]],
        options: dict[str, Any],
    ) -> Iterator[tuple[int, list[Generated]]]:
        """Each prompt's tokens, once all of its samples have ended."""
        self.catch_up(updates)
        tokens, ended = defaultdict[int, list[Generated]](list), [0] * len(prompts)
        context = ray.get_runtime_context()
        with self._model.generate(prompts, **options) as run:
            for new in run:
                if context.is_canceled():
                    return
                index = indices[new.index]
                tokens[index].append(replace(new, index=index))
                ended[new.index] += new.finish is not None
                if ended[new.index] == options["n"]:
                    yield index, tokens.pop(index)

    def score(
        self,
        updates: list[Update],
        indices: list[int],
        context: list[int],
        continuations: list[list[int]],
    ) -> Iterator[tuple[int, HostArray]]:
        self.catch_up(updates)
        scores = self._model.score(context, continuations)
        for place, index in enumerate(indices):  # Ray calls send, so this cannot yield from a zip.
            yield index, scores[place]
