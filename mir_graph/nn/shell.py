"""The step around a model's layers: from its description, and to its sampled tokens."""

from collections.abc import Sequence
from functools import cached_property

from mir_graph import ops
from mir_graph.graph.expr import Expr, minimum
from mir_graph.graph.graph import Graph, Tensor, apply
from mir_graph.graph.tensor import DType
from mir_graph.nn.limits import PAGE_SLOTS, Limits, pages_for
from mir_graph.nn.state import PagedState, SequenceState, State, StateLayout
from mir_graph.ops.drafts import AcceptDrafts, DraftRows, LookUpDrafts
from mir_graph.ops.sample import OFFSETS_WORDS, SETTINGS_WORDS, Sample, bitmap_words
from mir_graph.ops.step import BeginStep, SeenTokens

# `longest` is rounded up to this, so that it changes, and is looked at, only now and then.
LONGEST_STEP = 64
# Step variables that are 1 while some sequence of the step needs that stage of the sampler.
SAMPLER_STAGES = "any_penalty", "any_random", "any_top_k", "any_top_p"
SKIPS_SAMPLER = "skips_sampler"  # is 1 for a step whose tokens a later graph draws
HEAD_INPUT = "normed"  # in the graph for chunks: the rows of `hidden` whose logits are wanted

_BEGUN = "ids positions slots state_rows lengths query_starts output_rows sample_rows count"


class Shell:
    """Begins the decode graph, with one token a sequence, or with `chunks` the graph for any mix.

    `features` are the outputs of the model's tower, whose tokens may attend `both_ways`. With
    `three_axes`, a token's position is its time, row and column, which are all equal in the decode
    graph. `layout` says which layers get the pool for windows, and so comes from the state that an
    earlier shell recorded.
    """

    def __init__(
        self,
        layout: StateLayout,
        chunks: bool,
        features: Sequence[str] = (),
        three_axes: bool = False,
        both_ways: bool = False,
    ) -> None:
        self._layout, self.chunks = layout, chunks
        self.limits = limits = layout.limits
        self.graph = graph = Graph()
        self.state: list[State] = []
        self._most = most = limits.max_step_tokens if chunks else limits.max_batch
        # Image tokens go through the graph for chunks, even one at a time.
        tokens = graph.variable("tokens", 2 if chunks and not features else 1, most)
        sequences: int | Expr = tokens
        outputs: int | Expr = tokens
        every_position: int | Expr = 0
        if chunks:
            sequences = minimum(graph.variable("sequences", 1, limits.max_batch), tokens)
            outputs = minimum(graph.variable("outputs", 1, most), tokens)
            every_position = graph.variable("every_position", 0, 1)
        self.longest = graph.variable("longest", 1, limits.max_context + LONGEST_STEP)
        self.shared_tokens: int | Expr = 0  # a hint to attention, as `longest` is
        if not chunks:
            self.shared_tokens = graph.variable("shared_tokens", 0, limits.max_context)
        self._sampling = sampling = _SamplingStage(graph, limits)
        self._skips_sampler = graph.variable(SKIPS_SAMPLER, 0, 1)
        self.hidden_rows = graph.variable("hidden_rows", 0, most)  # all of them, or none

        rows, windowed = limits.state_rows, layout.window is not None
        self._page_table, self._window_table = sampling.page_table, sampling.page_table
        if windowed:
            self._window_table = graph.input("window_table", sampling.page_table.shape, "int32")
        # Each sequence has a record, and may start a page or copy one; each token has its id.
        entries = (1 + windowed) * (2 * limits.max_batch + pages_for(most))
        words = 3 * limits.max_batch + most + 2 * entries
        names = _BEGUN.split() + ["window_slots"] * windowed
        axis_positions = None
        if chunks and three_axes:
            axis_positions = graph.input("image.positions", [tokens, 3], "int32")
        results = apply(
            BeginStep,
            names,
            message=graph._declare("message", [words], "int32", "message"),
            last_tokens=sampling.last_tokens,
            shifts=graph.input("shifts", [rows], "int32") if three_axes else None,
            relay=_relay(graph, limits),
            given=_given(graph, limits),
            axis_positions=axis_positions,
            page_table=self._page_table,
            window_table=self._window_table if windowed else None,
            slot_tokens=sampling.slot_tokens,
            sequences=sequences,
            tokens=tokens,
            outputs=outputs,
            every_position=every_position,
        )
        begun = dict(zip(names, results, strict=True))
        self.ids, self.positions, self._slots = begun["ids"], begun["positions"], begun["slots"]
        self._window_slots = begun.get("window_slots", self._slots)
        self.state_rows, self.lengths = begun["state_rows"], begun["lengths"]
        self.query_starts = begun["query_starts"] if chunks else None
        self._output_rows, self._sample_rows = begun["output_rows"], begun["sample_rows"]
        self.positions = axis_positions or self.positions
        self._features, self._both_ways = features if chunks else (), both_ways
        if self._features:
            self._image_rows = graph.input("image.rows", [tokens], "int32")

    def paged(self, name: str, shape: Sequence[int], window: int | None = None) -> Tensor:
        """Declares `shape` values for each token, in the type of the KV pages."""
        dtype = self.limits.kv_dtype
        self.state.append(PagedState(name, tuple(shape), dtype, window))
        return self.graph.input(name, [self._layout.pages(window), PAGE_SLOTS, *shape], dtype)

    def paging(self, window: int | None) -> tuple[Tensor, Tensor]:
        """The page table, and the slots of the step's tokens, for a layer with this window."""
        if self._layout.is_windowed(window):
            return self._window_table, self._window_slots
        return self._page_table, self._slots

    def per_sequence(self, name: str, shape: Sequence[int], dtype: DType) -> Tensor:
        """Declares `shape` values for each sequence."""
        self.state.append(SequenceState(name, tuple(shape), dtype))
        return self.graph.input(name, [self.limits.state_rows, *shape], dtype)

    def with_images(self, x: Tensor, layer: int) -> Tensor:
        """`x`, plus the features that enter before `layer`. A text token gains zeros."""
        if layer >= len(self._features):
            return x
        spliced = self.graph.input(f"image.{self._features[layer]}", [self._most, x.shape[1]])
        return ops.add(x, ops.embedding(spliced, self._image_rows))

    @cached_property
    def ahead(self) -> Tensor | None:
        """How many later tokens of its image each token sees."""
        return self._beside_images("ahead") if self._both_ways else None

    @cached_property
    def fillers(self) -> Tensor | None:
        return self._beside_images("fillers")

    def _beside_images(self, name: str) -> Tensor | None:
        if not self._features:
            return None
        return self.graph.input(f"image.{name}", self._image_rows.shape, "int32")

    def output_rows(self, x: Tensor) -> Tensor:
        """The rows of `x` whose logits are wanted."""
        return ops.embedding(x, self._output_rows) if self.chunks else x

    def head_input(self, x: Tensor) -> Tensor:
        """Names `x`, so that the runtime can run the ops that follow it on their own."""
        if self.chunks:
            self.graph._rename(self.graph._spec(x, "the final norm's result"), HEAD_INPUT)
        return x

    def finish(self, hidden: Tensor, logits: Tensor) -> Graph:
        """Samples from `logits`, and declares the outputs."""
        picks = self._sample_rows, self.state_rows, self.lengths
        drawn = self._sampling.sample(logits, *picks, skipped=self._skips_sampler)
        for name, tensor in {"hidden": hidden, "logits": logits, **drawn}.items():
            self.graph.output(name, tensor)
        return self.graph


class _SamplingStage:
    """The sampler, and the tables through which it knows each sequence's tokens."""

    def __init__(self, graph: Graph, limits: Limits) -> None:
        self._graph, self._rows = graph, limits.state_rows
        self._stages = {name: graph.variable(name, 0, 1) for name in SAMPLER_STAGES}
        self.page_table = graph.input("page_table", [self._rows, limits.table_width], "int32")
        self.slot_tokens = graph.input("slot_tokens", [limits.pages, PAGE_SLOTS], "int32")
        self.last_tokens = graph.input("last_tokens", [self._rows, 2], "int32")

    def sample(
        self,
        logits: Tensor,
        logit_rows: Tensor | None,
        state_rows: Tensor,
        lengths: Tensor,
        skipped: int | Expr = 0,
    ) -> dict[str, Tensor]:
        """Without `logit_rows` a sequence has several rows, and none is kept as its last."""
        graph, rows = self._graph, self._rows
        vocab = graph._spec(logits, "logits").width
        history = {
            "slot_tokens": self.slot_tokens,
            "page_table": self.page_table,
            "state_rows": state_rows,
            "lengths": lengths,
        }
        (seen,) = apply(SeenTokens, **history, vocab=vocab, when=self._stages["any_penalty"])
        results = apply(
            Sample,
            ("out", "log_probs", "sampled_log_probs"),
            logits=logits,
            logit_rows=logit_rows,
            **history,
            settings=graph.input("settings", [rows, SETTINGS_WORDS], "uint32"),
            allowed=graph.input("allowed", [rows, bitmap_words(vocab)], "uint32"),
            offsets=graph.input("offsets", [rows, OFFSETS_WORDS], "uint32"),
            seen=seen,
            last_tokens=self.last_tokens if logit_rows else None,
            any_random=self._stages["any_random"],
            any_top_k=self._stages["any_top_k"],
            any_top_p=self._stages["any_top_p"],
            skipped=skipped,
        )
        return dict(zip(("sampled", "log_probs", "sampled_log_probs"), results, strict=True))


def sampler_graph(limits: Limits, vocab: int) -> Graph:
    """A step's sampler alone, for some of the rows of logits that a step has left."""
    graph = Graph()
    sequences = graph.variable("sequences", 1, limits.max_batch)
    logits = graph.input("logits", [graph.variable("outputs", 1, 2**31 - 1), vocab], "float32")
    names = "logit_rows", "state_rows", "lengths"
    logit_rows, state_rows, lengths = (graph.input(name, [sequences], "int32") for name in names)
    drawn = _SamplingStage(graph, limits).sample(logits, logit_rows, state_rows, lengths)
    for name, tensor in drawn.items():
        graph.output(name, tensor)
    return graph


def _relay(graph: Graph, limits: Limits) -> Tensor:
    return graph.input("relay", [limits.state_rows, 3], "int32")


def _given(graph: Graph, limits: Limits) -> Tensor:
    return graph.input("given", [limits.given_words], "int32")


def _rounds(graph: Graph, limits: Limits) -> Tensor:
    return graph.input("rounds", [graph.variable("sequences", 1, limits.max_batch), 3], "int32")


def accepting_graph(limits: Limits, vocab: int) -> Graph:
    """Samples from every row of a step's logits, and counts the drafts that agree."""
    graph = Graph()
    tokens = graph.variable("tokens", 1, limits.checked_tokens)
    rounds, relay = _rounds(graph, limits), _relay(graph, limits)
    state_rows, lengths = apply(
        DraftRows, ("state_rows", "lengths"), rounds=rounds, relay=relay, tokens=tokens
    )
    stage = _SamplingStage(graph, limits)
    logits = graph.input("logits", [tokens, vocab], "float32")
    drawn = stage.sample(logits, None, state_rows, lengths)
    (accepted,) = apply(
        AcceptDrafts,
        rounds=rounds,
        slot_tokens=stage.slot_tokens,
        page_table=stage.page_table,
        sampled=drawn["sampled"],
        relay=relay,
    )
    for name, tensor in {**drawn, "accepted": accepted}.items():
        graph.output(name, tensor)
    return graph


def lookup_graph(limits: Limits, match: int) -> Graph:
    """Leaves drafts from each sequence's own tokens in `given`."""
    graph = Graph()
    stage = _SamplingStage(graph, limits)
    apply(
        LookUpDrafts,
        (),
        rounds=_rounds(graph, limits),
        slot_tokens=stage.slot_tokens,
        page_table=stage.page_table,
        relay=_relay(graph, limits),
        given=_given(graph, limits),
        match=match,
        stride=limits.max_batch,
    )
    return graph
