"""A loaded model's memory and graphs, and the launch of checked tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

from mir_graph.backends.base import Backend, Buffer
from mir_graph.backends.instance import Instance
from mir_graph.errors import PoolExhaustedError, UsageError
from mir_graph.nn.limits import PAGE_SLOTS
from mir_graph.nn.shell import LONGEST_STEP, SKIPS_SAMPLER
from mir_graph.nn.state import StateLayout
from mir_graph.ops.step import LAST_SAMPLED, relayed_length
from mir_graph.planner.plan import Plan, ranges_of
from mir_graph.runtime.device_tokens import DeviceTokens
from mir_graph.runtime.feeds import checked_tokens, cut_into_launches
from mir_graph.runtime.head import Head
from mir_graph.runtime.holdings import Holdings
from mir_graph.runtime.outputs import OutputLease, OutputPool
from mir_graph.runtime.prefix_cache import Key
from mir_graph.runtime.readouts import Readout
from mir_graph.runtime.sampler import Sampler
from mir_graph.runtime.sharing import shared_tokens
from mir_graph.runtime.spans import continued_from
from mir_graph.runtime.step_inputs import Batch, Provider
from mir_graph.runtime.track import Feed, Track

FEED_BACK = [LAST_SAMPLED]
_FEW_SEQUENCES = 16  # so few gain nothing from reading a shared prefix together


def input_specs(plans: Sequence[Plan]) -> dict[str, Any]:
    """The largest shape, and the type, of every input of a model's graphs."""
    return {
        name: (spec.largest_shape(ranges), spec.dtype)
        for plan, ranges in zip(plans, map(ranges_of, plans), strict=True)
        for name, spec in plan.tensors.items()
        if spec.role == "input"
    }


class Engine:
    """Call it inside `with backend.active:`. `providers` are made from the graphs' inputs."""

    def __init__(
        self,
        backend: Backend,
        layout: StateLayout,
        plans: tuple[Plan, Plan],
        weights: Mapping[str, Buffer],
        providers: Sequence[Callable[[Mapping[str, Buffer]], Provider]],
        eager: bool,
        prefix_cache: bool,
    ) -> None:
        self.backend, self.limits, self._eager = backend, layout.limits, eager
        self.vocab = plans[0].tensors["logits"].width
        self.state = backend.allocate_together(input_specs(plans), zeroed=True, evictable=True)
        declared = {state.name for state in layout.declared}
        self.tables = {n: buffer for n, buffer in self.state.items() if n not in declared}
        # Bound while no step asks for hidden states, and never written.
        self._no_hidden = backend.allocate((1, plans[0].tensors["hidden"].width), "bf16")
        self.decode, self.chunks = (Instance(backend, plan, eager) for plan in plans)
        self.instances = {"decode": self.decode, "chunks": self.chunks}
        for instance in (self.decode, self.chunks):
            buffers = {**weights, **self.state}.items()
            instance.bindings.update({n: b for n, b in buffers if n in instance.plan.tensors})

        self.sampler = Sampler(backend, self.limits, plans[0], self.state, eager)
        self._of_model = [make(self.state) for make in providers]
        self.device_tokens = DeviceTokens(backend, self.state["given"])
        self._providers = [self.sampler, self.device_tokens, *self._of_model]
        for provider in self._of_model:
            self.instances |= provider.instances
        key_of = partial(_key_of, self._of_model) if self._of_model else tuple
        self.holdings = Holdings(backend, layout, self.state, key_of if prefix_cache else None)
        self.outputs = OutputPool(backend, plans[0])
        self.stats = backend.stats
        self._readouts: dict[int, Readout] = {}
        self._head: Head | None = None
        self._last_shape: tuple[Any, ...] | None = None  # what the step variables were set from

    def checked(self, given: Any) -> list[int] | Buffer:
        """A caller's tokens as ids, or as an array on the GPU that holds them."""
        tokens = checked_tokens(self.backend, given, self.vocab)
        return self.with_attachments(given, tokens) if isinstance(tokens, list) else tokens

    def with_attachments(self, given: Any, ids: list[int]) -> list[int]:
        """The checked `ids` of `given`, with whatever its tokens carry, such as their image."""
        for provider in self._of_model:
            ids = provider.check(given, ids)
        return ids

    def checked_ids(self, given: Any) -> list[int]:
        tokens = self.checked(given)
        if not isinstance(tokens, list):
            raise UsageError("these ids are needed on the host: pass them as a list")
        return tokens

    def open(self, track: Track, parent: Track | None = None) -> None:
        self.holdings.open(track, parent)
        self._restart(track)

    def resume(self, track: Track, most: int) -> int:
        """As `Holdings.resume`."""
        matched = self.holdings.resume(track, most)
        if track.computed:
            self._restart(track)
        return matched

    def _restart(self, track: Track) -> None:
        for provider in self._of_model:
            provider.restart(track)

    def recall(self, track: Track) -> None:
        """Ends a stream's hold on a track, and drops whatever it had queued past its reader."""
        if (loan := track.loan) is not None:
            self.holdings.truncate(track, loan.length)
            track.choice.lift_limits(loan.length)
            track.next_token, track.loan = loan.next_token, None

    def forget(self) -> None:
        """Drops all that was computed with the weights. Sequences keep their tokens."""
        for track in self.holdings.tracks:
            self.recall(track)
            self.holdings.set_aside(track)
        self.holdings.mend()
        for provider in self._of_model:
            provider.forget()

    def release_outputs(self) -> None:
        """Frees every output that the caller does not hold."""
        self._last_shape = None
        for instance in (self.decode, self.chunks):
            self.outputs.release(instance)
        self.sampler.release_outputs()
        for part in filter(None, (*self._readouts.values(), self._head)):
            part.release_outputs()

    def catch_up(self, track: Track, busy: Sequence[Feed] = (), length: int | None = None) -> None:
        """Gives state to a track's tokens, or to `length` of them. `busy` tracks keep theirs."""
        length = len(track.tokens) if length is None else length
        if not track.computed:
            self.resume(track, length)
        if track.computed < length:
            feeds = [(track, track.computed, track.tokens[track.computed : length])]
            self.run(feeds, length - track.computed, False, self.outputs.lease(1), busy)

    def head(self) -> Head:
        self._head = self._head or Head(self.chunks)
        return self._head

    def readout(self, top: int) -> Readout:
        if top not in self._readouts:
            limits = self.limits
            most = max(limits.max_batch, limits.checked_tokens) if top else limits.max_step_tokens
            self._readouts[top] = Readout(self.backend, self.vocab, most, top, self._eager)
        return self._readouts[top]

    def run(
        self,
        feeds: list[Feed],
        total: int,
        every_position: bool,
        lease: OutputLease,
        busy: Sequence[Feed] = (),
    ) -> None:
        """Launches checked feeds, each of which starts where its track's state ends.

        If it fails, each track's state goes back to there or before, and its ids wait to run.
        """
        try:
            if self._of_model and any(_first_to_run(feed) < feed[1] for feed in feeds):
                self._launch_from_spans(feeds, every_position, lease.buffers, [*feeds, *busy])
            elif total <= self.limits.max_step_tokens:
                self._launch(feeds, every_position, lease.buffers, busy)
            else:
                self._launch_in_parts(feeds, every_position, lease.buffers, [*feeds, *busy])
            lease.ready.record()
        except BaseException:
            for track, past, _ in feeds:
                # Kernels that run one at a time may have stopped between two layers.
                self.holdings.withdraw(track, past, self._eager and track.computed > past)
            raise
        self.stats.steps += 1

    def can_repeat(self, sequences: int) -> bool:
        """Whether the last launch fed so many one token of text each, and sampled as it ran.

        The eager twin never does, so that it stays a check on `repeat`.
        """
        if self._eager or self._last_shape is None:
            return False
        instance, tokens, _, _, _, switches, _, _ = self._last_shape
        return instance is self.decode and tokens == sequences and SKIPS_SAMPLER not in switches

    def repeat(
        self, tracks: list[Track], records: list[int], ids: list[int], lease: OutputLease
    ) -> None:
        """That launch again with other `ids`. If it fails, the tracks are as they were.

        For this one, `with backend.launching:` is enough.
        """
        try:
            for index, track in enumerate(tracks):
                track.computed += 1
                track.tokens.append(ids[index])
            self.decode.launch_again(lease.buffers, "message", records + ids)
            lease.ready.record()
        except BaseException:
            with self.backend.active:
                for track, past, token in zip(tracks, records[1::3], ids, strict=True):
                    self.holdings.truncate(track, past)
                    track.next_token = token if token == LAST_SAMPLED else None
            raise
        self.stats.steps += 1

    def _launch_from_spans(
        self,
        feeds: list[Feed],
        every_position: bool,
        outputs: Mapping[str, Buffer],
        busy: Sequence[Feed],
    ) -> None:
        """Feeds that continue a span run its start again, whose results are dropped."""
        longer: list[Feed] = []
        for (track, past, tokens), start in zip(feeds, map(_first_to_run, feeds), strict=True):
            if start < past:
                self.holdings.set_aside(track, start)
                self.catch_up(track, busy, start)
            longer.append((track, start, track.tokens[start:past] + tokens))
        ends = list(accumulate(len(tokens) for _, _, tokens in longer))
        total, hidden = ends[-1], "hidden" in outputs
        by_token = ["logits"] * every_position + ["hidden"] * hidden
        spare = self.outputs.lease(total if every_position else 1, total * hidden)
        buffers = {**outputs, **{name: spare.buffers[name] for name in by_token}}
        self._launch_in_parts(longer, every_position, buffers, busy)
        row = 0
        for (_, _, tokens), end in zip(feeds, ends, strict=True):
            for name in by_token:
                own = buffers[name].rows(end - len(tokens), end)
                self.backend.copy(outputs[name].rows(row, row + len(tokens)), own)
            row += len(tokens)

    def _launch_in_parts(
        self,
        feeds: list[Feed],
        every_position: bool,
        outputs: Mapping[str, Buffer],
        busy: Sequence[Feed],
    ) -> None:
        for part, sequence, token in cut_into_launches(feeds, self.limits.max_step_tokens):
            starts = {"logits": token if every_position else sequence, "hidden": token}
            views = {
                name: buffer.rows(starts.get(name, sequence), buffer.shape[0])
                for name, buffer in outputs.items()
            }
            self._launch(part, every_position, views, busy)

    def _launch(
        self,
        feeds: list[Feed],
        every_position: bool,
        outputs: Mapping[str, Buffer],
        busy: Sequence[Feed],
    ) -> None:
        records: list[int] = []
        ids: list[int] = []
        growing: list[Feed] = []
        filling: list[Feed] = []
        longest = 0
        for feed in feeds:
            track, past, tokens = feed
            records += (track.row, past, len(ids))
            ids += tokens
            length = past + len(tokens)
            if length > track.writable:
                growing.append(feed)
            if length - length % PAGE_SLOTS > past:
                filling.append(feed)
            if length > longest:
                longest = length
        table_entries = self.holdings.grow(growing, [*feeds, *busy]) if growing else []
        batch = Batch(feeds, ids, len(ids) > len(feeds), not every_position)
        for provider in self._providers:
            provider.prepare(batch)
        # Before the launch, so that `withdraw` knows how far the device may have got.
        for track, past, tokens in feeds:
            track.computed = past + len(tokens)
            track.tokens += tokens[len(track.tokens) - past :]

        self._submit(batch, records + batch.ids + table_entries, longest, every_position, outputs)
        if batch.samples_later:
            self.sampler.follow(batch, outputs)
        if filling:
            self.holdings.filled(filling)

    def run_relayed(
        self,
        codes: Mapping[Track, list[int]],
        offset: int,
        ends: Mapping[Track, int],
        has_drafts: bool,
        outputs: Mapping[str, Buffer],
    ) -> None:
        """Feeds each track its `codes` from `offset` past the length that the relay has for it.

        The host knows only that it stays within `ends`, and `confirm`s its tokens later. A step
        that `has_drafts` gives every token's logits, and leaves sampling to `Sampler.accept`.
        """
        spans = [(t, t.computed, FEED_BACK * (ends[t] - t.computed)) for t in codes]
        growing = [span for span in spans if ends[span[0]] > span[0].writable]
        records: list[int] = []
        ids: list[int] = []
        for track, own in codes.items():
            records += (track.row, relayed_length(offset), len(ids))
            ids += own
        feeds = [(track, track.computed, own) for track, own in codes.items()]
        batch = Batch(feeds, ids, len(ids) > len(feeds), samples_later=has_drafts)
        try:
            table_entries = self.holdings.grow(growing, spans) if growing else []
            self.holdings.may_reach(ends)
            for provider in self._providers:
                provider.prepare(batch)
            message = records + batch.ids + table_entries
            self._submit(batch, message, max(ends.values()), has_drafts, outputs)
        except PoolExhaustedError:
            raise
        except BaseException:
            for track in codes:
                self.holdings.withdraw(track, track.computed, self._eager)
            raise

    def _submit(
        self,
        batch: Batch,
        message: list[int],
        longest: int,
        every_position: bool,
        outputs: Mapping[str, Buffer],
    ) -> None:
        instance = self.chunks if batch.chunks else self.decode
        longest += -longest % LONGEST_STEP
        hidden = "hidden" in outputs
        sequences, shared = len(batch.feeds), 0
        if sequences > _FEW_SEQUENCES and not batch.chunks:
            ids = self.holdings.pages.ids
            shared = shared_tokens([ids[track.row] for track, _, _ in batch.feeds])
        sizes = len(batch.ids), sequences, longest, shared
        shape = instance, *sizes, batch.switches, every_position, hidden
        if shape == self._last_shape:
            instance.bindings.swap(outputs, "message", message)
        else:
            self._last_shape = None
            instance.bindings.update({**self._variables(*shape), "message": message, **outputs})
            self._last_shape = shape
        instance.launch()

    def _variables(
        self,
        instance: Instance,
        tokens: int,
        sequences: int,
        longest: int,
        shared: int,
        switches: tuple[str, ...],
        every_position: bool,
        hidden: bool,
    ) -> dict[str, Any]:
        values: dict[str, Any] = {
            name: int(name in switches) for each in self._providers for name in each.switches
        }
        values |= {"tokens": tokens, "longest": longest}
        values |= {"hidden_rows": tokens * hidden, "hidden": self._no_hidden}
        if instance is self.chunks:
            values |= {"sequences": sequences, "every_position": int(every_position)}
            values["outputs"] = tokens if every_position else sequences
        else:
            values["shared_tokens"] = shared
        return values


def _first_to_run(feed: Feed) -> int:
    """Where a feed's launch must start. Cached tokens have seen all of their span already."""
    track, past, tokens = feed
    is_cached = past == PAGE_SLOTS * track.cached_pages
    return past if is_cached else continued_from(track.tokens, past, tokens[0])


def _key_of(providers: Sequence[Provider], tokens: list[Any]) -> Key:
    return tuple(reduce(lambda known, provider: provider.identify(known), providers, tokens))
