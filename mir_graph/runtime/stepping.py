"""A step that the caller feeds: its checks, its launches, and going back if it fails."""

import math
from collections.abc import Collection
from itertools import accumulate
from typing import Any

from mir_graph.backends.base import Buffer
from mir_graph.errors import PoolExhaustedError, UsageError
from mir_graph.ops.step import LAST_SAMPLED
from mir_graph.runtime.engine import FEED_BACK, Engine
from mir_graph.runtime.feeds import is_one_id
from mir_graph.runtime.outputs import OutputLease, StepOutput
from mir_graph.runtime.sampling import Choice
from mir_graph.runtime.track import Feed, Track


def take_step(
    engine: Engine,
    tracks: list[Track],
    inputs: Collection[Any],
    tail: int,
    hidden: bool,
    top: int,
    drafts: bool,
) -> StepOutput:
    """Checks everything, then takes memory, then launches. A refusal changes nothing.

    Up to `tail` last tokens of each feed get logits, or with 0 its last alone.
    """
    limits = engine.limits
    feeds: list[Feed] = []
    on_device: dict[Track, Buffer] = {}
    behind: list[Track] = []
    prompts: list[tuple[Choice, int]] = []
    total = 0
    for track, given in zip(tracks, inputs, strict=True):
        if given is None:
            if track.next_token is None:
                raise UsageError(
                    "None feeds a sequence its last sampled token, but this one has none since "
                    "it was made or truncated: pass token ids"
                )
            tokens = [track.next_token]
        elif is_one_id(given, engine.vocab):
            tokens = given
        elif isinstance(checked := engine.checked(given), list):
            tokens = checked
        else:
            on_device[track] = checked
            tokens = FEED_BACK * math.prod(checked.shape)
        past = len(track.tokens)
        if past + len(tokens) > limits.max_context:
            raise UsageError(
                f"the sequence would reach {past + len(tokens)} tokens, and max_context is "
                f"{limits.max_context}: truncate it, or load with a larger max_context"
            )
        if track.computed < past:
            behind.append(track)
        if len(tokens) > 1:
            prompts.append((track.choice, past + len(tokens)))
        feeds.append((track, past, tokens))
        total += len(tokens)

    if on_device:
        engine.device_tokens.check_room(on_device)
    if drafts and total > limits.checked_tokens:
        raise UsageError(
            f"a step can check {limits.checked_tokens} tokens with drafts=True, not {total}"
        )
    logit_rows = sum(min(tail, len(feed[2])) for feed in feeds) if tail else len(feeds)
    hidden_rows = total if hidden else 0
    lease = engine.outputs.lease(logit_rows, hidden_rows)
    readout = engine.readout(top) if top else None
    for track in behind:
        engine.catch_up(track, feeds)
    try:
        if prompts:
            engine.holdings.reserve(feeds, engine.holdings.pages)
            for choice, length in () if drafts else prompts:
                choice.end_prompt(length)
        if on_device or tail:
            with engine.device_tokens.placed(on_device):
                _run_keeping(engine, feeds, tail, lease)
        else:
            engine.run(feeds, total, False, lease)
        if drafts:
            return StepOutput(
                lease, len(feeds), total, hidden_rows, drawn=_accept(engine, feeds, lease)
            )
        likeliest = None
        if readout:
            sizes = (min(len(tokens), tail or 1) for _, _, tokens in feeds)
            rows = [end - 1 for end in accumulate(sizes)]
            likeliest = readout.launch(lease.buffers["logits"], rows)
        for track, _, _ in feeds:
            track.next_token = LAST_SAMPLED
        return StepOutput(lease, len(feeds), logit_rows, hidden_rows, likeliest)
    except BaseException as error:  # Ctrl-C too: what reached the device lies past the lengths
        is_whole = all(len(track.tokens) == past for track, past, _ in feeds)
        if is_whole and isinstance(error, PoolExhaustedError):
            raise
        for (track, past, tokens), given in zip(feeds, inputs, strict=True):
            engine.holdings.truncate(track, past)
            track.next_token = tokens[0] if given is None else None
        raise


def _run_keeping(engine: Engine, feeds: list[Feed], tail: int, lease: OutputLease) -> None:
    """The tokens before a feed's `tail` run first, in launches of their own."""
    heads = [(t, past, ids[:-tail]) for t, past, ids in feeds if 0 < tail < len(ids)]
    if heads:
        total = sum(len(ids) for _, _, ids in heads)
        engine.run(heads, total, False, engine.outputs.lease(len(heads)), feeds)
    tails = [(track, track.computed, ids[-tail:]) for track, _, ids in feeds]
    engine.run(tails, sum(len(ids) for _, _, ids in tails), tail > 0, lease)


def _accept(engine: Engine, feeds: list[Feed], lease: OutputLease) -> OutputLease:
    """Checks the drafts of a step that the caller fed."""
    for track, past, _ in feeds:
        engine.sampler.relay(track, past)
        track.next_token = None
    engine.sampler.set_rounds({track: len(tokens) - 1 for track, _, tokens in feeds})
    return engine.sampler.accept(lease.buffers["logits"], [track for track, _, _ in feeds])
