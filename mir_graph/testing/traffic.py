"""Seeded use of a model through its public calls: prompts, images, forks, cuts and samplers."""

from collections.abc import Iterator
from itertools import chain, repeat

import numpy as np

from mir_graph.nn.limits import PAGE_SLOTS
from mir_graph.planner.costs import cost_of
from mir_graph.runtime.images import tokens_of
from mir_graph.runtime.model import Model
from mir_graph.runtime.sampling import Sampling
from mir_graph.runtime.sequence import Sequence
from mir_graph.testing.inputs import draw
from mir_graph.vision.family import Tile, Vision

LONGEST_PROMPT = 600  # past the length from which attention splits a context
_NUMPY_PROMPT_FLOPS = 2e10


def _sampling(rng: np.random.Generator) -> Sampling:
    if rng.random() < 0.5:
        return Sampling()
    return Sampling(
        temperature=float(rng.uniform(0.5, 1.5)),
        top_k=int(rng.choice([0, 20])),
        top_p=float(rng.choice([1, 0.9])),
        repetition_penalty=float(rng.choice([1, 1.3])),
        seed=int(rng.integers(1 << 32)),
    )


class Traffic:
    def __init__(self, model: Model, rng: np.random.Generator) -> None:
        self._model, self._rng = model, rng
        self._pool_tokens = model.free_kv_tokens
        self._vision = model._source.blueprint.vision
        self._open: list[Sequence] = []
        self._most_open = min(model.max_batch, model._limits.state_rows)

    def steps(self) -> Iterator[None]:
        """Takes a step at each turn, going round the regimes of both graphs in random order."""
        plans, rng = self._model.plans, self._rng
        prompts = [r for r in plans["chunks"].regimes if r.low <= LONGEST_PROMPT]
        longest = LONGEST_PROMPT
        if self._model.backend != "cuda":  # NumPy is slow, so a large model gets short prompts
            plan = plans["decode"]
            usual = {variable.name: variable.initial for variable in plan.variables}
            token_flops = cost_of(plan, range(len(plan.ops)), usual).flops
            longest = min(longest, int(_NUMPY_PROMPT_FLOPS / token_flops))
        turns = [(regime, True) for regime in prompts]
        turns += [(regime, False) for regime in plans["decode"].regimes]
        # The first round reaches every regime. Later ones also rebind within each decode regime.
        for decode_steps in chain([1], repeat(3)):
            for regime, is_prompt in (turns[index] for index in rng.permutation(len(turns))):
                # Batch 1 comes twice, as in a steady loop, where little but the outputs is rebound.
                for _ in range(1 if is_prompt else decode_steps * (1 + (regime.high == 1))):
                    if is_prompt:
                        tokens = draw(rng, regime.low, min(regime.high, max(regime.low, longest)))
                        batch = draw(rng, 1, max(1, min(tokens - 1, self._most_open)))
                    else:
                        tokens = batch = min(draw(rng, regime.low, regime.high), self._most_open)
                    chosen = self._step(batch, tokens, is_prompt)
                    yield
            if self._model.max_context > 1:
                yield from self._repeat(chosen[0])

    def _repeat(self, sequence: Sequence) -> Iterator[None]:
        """Two steps on one page with nothing between, of which the second takes the short way."""
        last = min(len(sequence), self._model.max_context - 1) - 1
        sequence.truncate(last - last % PAGE_SLOTS)
        for feed in (self._ids(1), None):
            self._output = self._model.step({sequence: feed})
            yield

    def _step(self, batch: int, tokens: int, prompt: bool) -> list[Sequence]:
        model, rng = self._model, self._rng
        batch = min(batch, max(1, self._pool_tokens // (4 * PAGE_SLOTS)))
        tokens = max(batch, min(tokens, self._pool_tokens - PAGE_SLOTS * batch))
        self._churn(batch)
        chosen = [self._open[index] for index in rng.permutation(len(self._open))[:batch]]
        counts = 1 + rng.multinomial(tokens - batch, rng.dirichlet([0.3] * batch))
        counts = np.minimum(counts, model.max_context)
        for sequence, count in zip(chosen, counts, strict=True):
            sequence.truncate(min(len(sequence), model.max_context - count))
        for sequence in sorted(self._open, key=len):
            if model.free_kv_tokens < tokens + 2 * PAGE_SLOTS * batch:
                sequence.truncate(0)
        feeds: dict[Sequence, list[int] | None] = {
            sequence: None
            if count == 1 and sequence._has_token and rng.random() < 0.5
            else self._ids(count)
            for sequence, count in zip(chosen, counts, strict=True)
        }
        if prompt and self._vision:
            image = self._image_tokens(self._vision)[: counts[0]]
            feeds[chosen[0]] = self._ids(counts[0] - len(image)) + image
        every = tokens <= 64 and rng.random() < 0.3
        # Held as a caller's loop holds it, so that the next step writes to other buffers.
        self._output = model.step(
            feeds, logits="all" if every else "last", hidden=rng.random() < 0.3
        )
        return chosen

    def _ids(self, count: int) -> list[int]:
        ids = self._rng.integers(self._model.vocab_size, size=count).tolist()
        mark = self._vision and self._vision.image_token_id
        return [0 if token == mark else token for token in ids]

    def _image_tokens(self, vision: Vision) -> list[int]:
        """Those of a tile or two of noise, as far as the context has room for them."""
        from PIL import Image

        height, width = self._rng.integers(16, 200, 2)
        noise = Image.fromarray(self._rng.integers(256, size=(height, width, 3), dtype=np.uint8))
        tiles = [piece for piece in vision.cut(noise) if isinstance(piece, Tile)]
        fitting = [tile for tile in tiles if tile.tokens <= self._model.max_context]
        return [token for tile in fitting[: draw(self._rng, 1, 2)] for token in tokens_of(tile)]

    def _churn(self, batch: int) -> None:
        rng, sequences = self._rng, self._open
        if sequences:
            sequence, chance = sequences[rng.integers(len(sequences))], rng.random()
            if chance < 0.2:
                sequence.truncate(draw(rng, 0, len(sequence)))
            elif chance < 0.4 and len(sequences) < self._most_open:
                sequences.append(sequence.fork())
            elif chance < 0.55:
                sequences.remove(sequence)
                sequence.close()
            elif chance < 0.8:
                sequence.sampling = _sampling(rng)
        while len(sequences) < batch:
            sequences.append(self._model.sequence(_sampling(rng)))
