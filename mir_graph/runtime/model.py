"""A loaded model: sequences, steps and generation."""

from __future__ import annotations

import numbers
from collections import abc
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from mir_graph.backends.base import Stats
from mir_graph.errors import UsageError
from mir_graph.graph.tensor import HostArray
from mir_graph.nn.limits import PAGE_SLOTS
from mir_graph.ops.log_probs import MOST_TOP
from mir_graph.planner.plan import Plan
from mir_graph.runtime.drafters import Drafter
from mir_graph.runtime.engine import Engine
from mir_graph.runtime.generation import Generation
from mir_graph.runtime.handle import EngineHandle
from mir_graph.runtime.orders import Order, make_jobs
from mir_graph.runtime.outputs import StepOutput
from mir_graph.runtime.prompts import Prompter, PromptOptions, each_prompt
from mir_graph.runtime.repeats import Repeat
from mir_graph.runtime.request import Source
from mir_graph.runtime.sampling import Sampling, check_sampling
from mir_graph.runtime.scoring import score
from mir_graph.runtime.sequence import Sequence, tracks_of
from mir_graph.runtime.stepping import take_step
from mir_graph.runtime.track import Track
from mir_graph.text.text_stream import TextStream
from mir_graph.weights.store import WeightStore

# Text, chat messages, or token ids.
Prompt = str | abc.Sequence[abc.Mapping[str, Any]] | abc.Sequence[int]
Stop = str | abc.Sequence[str] | None


@dataclass
class ModelStats(Stats):
    """`reused_tokens` counts the tokens of prompts that came from the prefix cache.

    `drafted_tokens` counts the drafts that `generate` checked, and `accepted_tokens` those kept.
    """

    reused_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Model:
    """Made by `mir_graph.load`. Calls may come from any thread; they take turns."""

    def __init__(
        self, source: Source, engine: Engine, store: WeightStore, drafter: Drafter | None
    ) -> None:
        self._source, self._limits = source, engine.limits
        self._handle = EngineHandle(engine, store, drafter)
        self._stats, self._backend_name = engine.backend.stats, engine.backend.name
        self._plans = {name: instance.plan for name, instance in engine.instances.items()}
        self._prompter = Prompter(source, engine.limits.max_context)

    def __repr__(self) -> str:
        return f"<Model {self._source.name} on {self.backend}>"

    @property
    def backend(self) -> str:
        """`"cuda"` or `"reference"`."""
        return self._backend_name

    @property
    def stats(self) -> ModelStats:
        return ModelStats(**asdict(self._stats), **self._handle.counts)

    @property
    def plans(self) -> dict[str, Plan]:
        """The `"decode"` plan, for one token a sequence, and the `"chunks"` plan for the rest.

        A model that takes images also has a `"tower"` plan.
        """
        return dict(self._plans)

    @property
    def vocab_size(self) -> int:
        return self._source.blueprint.vocab_size

    @property
    def max_batch(self) -> int:
        return self._limits.max_batch

    @property
    def max_context(self) -> int:
        return self._limits.max_context

    @property
    def end_of_turn_ids(self) -> frozenset[int]:
        return self._prompter.end_ids

    @property
    def recommended_sampling(self) -> Sampling:
        """What the checkpoint's generation_config.json asks for. It applies only if passed."""
        return self._prompter.recommended_sampling

    @property
    def free_kv_tokens(self) -> int:
        """The room in pages that no sequence holds, cached or not. It goes 16 tokens at a time."""
        with self._handle.lock:
            return PAGE_SLOTS * self._handle.engine().holdings.pages.pool.available

    def sequence(self, sampling: Sampling | None = None) -> Sequence:
        """An empty sequence. It samples greedily unless told otherwise."""
        track = Track()
        if sampling is not None:
            check_sampling(sampling, self.vocab_size)
            track.choice.set_sampling(sampling)
        with self._handle.lock:
            sequence = Sequence(self._handle, track)
            self._handle.engine().open(track)
        return sequence

    def step(
        self,
        inputs: abc.Mapping[Sequence, Any],
        *,
        logits: Literal["last", "all"] | int = "last",
        hidden: bool = False,
        top_log_probs: int = 0,
        drafts: bool = False,
    ) -> StepOutput:
        """Appends tokens to each sequence and samples its next one. It returns without waiting.

        A sequence's tokens are a list of ids, `None` for the token that it sampled last, or an
        integer array on the GPU. A refused step changes nothing. A number as `logits` keeps those
        of up to that many last tokens of each sequence.

        With `drafts`, all but the first of each sequence's tokens are guesses. The step samples
        after every token, and `accepted` says how many guesses to keep.
        """
        handle, is_last = self._handle, logits == "last" and not drafts
        is_plain = is_last and not hidden and type(top_log_probs) is int and not top_log_probs
        with handle.lock:
            repeat, handle.repeat = handle.repeat, None
            if repeat and is_plain and type(inputs) is dict and (output := repeat.step(inputs)):
                handle.repeat = repeat
                return output

            tail = 0 if is_last else self._checked_tail(logits, hidden, drafts)
            top = 0 if is_plain else self._checked_top(top_log_probs)
            if type(inputs) is not dict and not isinstance(inputs, abc.Mapping):
                raise UsageError(
                    f"a step takes a dict from sequences to tokens, not {inputs!r:.80}"
                )
            if not 0 < len(inputs) <= self._limits.max_batch:
                raise UsageError(
                    f"a step takes 1 to {self.max_batch} sequences (max_batch), not {len(inputs)}"
                )
            if top and drafts:
                raise UsageError("a step takes top_log_probs or drafts, not both")
            engine = handle.engine()
            with engine.backend.active:
                tracks = tracks_of(handle, engine, inputs)
                output = take_step(engine, tracks, inputs.values(), tail, hidden, top, drafts)
            if is_plain and engine.can_repeat(len(tracks)):
                handle.repeat = Repeat(engine, tracks)
            return output

    def _checked_tail(self, logits: Any, hidden: bool, drafts: bool) -> int:
        """How many of each sequence's last tokens get logits."""
        if logits in ("last", "all"):
            return self.max_context
        if type(logits) is not int or logits < 1:
            raise UsageError(f'logits must be "last", "all" or a positive integer, not {logits!r}')
        if hidden or drafts:
            raise UsageError('hidden and drafts cover every token: pass them with logits="all"')
        return logits

    def _checked_top(self, top: Any) -> int:
        most = min(MOST_TOP, self.vocab_size)
        if not isinstance(top, numbers.Integral) or not 0 <= int(top) <= most:
            raise UsageError(f"top_log_probs must be an integer from 0 to {most}, not {top!r:.80}")
        return int(top)

    def score(self, context: Any, continuations: abc.Iterable[Any]) -> list[HostArray]:
        """For each list of ids, the float32 log-probability of each of its tokens after `context`.

        The context runs once, and the logits stay on the device.
        """
        with self._handle.turn() as engine:
            lists = [context, *continuations] if isinstance(continuations, abc.Iterable) else []
            if not lists or not all(isinstance(ids, abc.Sized) for ids in lists):
                raise UsageError("score takes a list of ids, and a list of such lists")
            first, *rest = (engine.checked_ids(ids) if len(ids) else [] for ids in lists)
        if not first:
            raise UsageError("score needs a context of at least one token, such as BOS")
        if (longest := len(first) + max(map(len, rest), default=1) - 1) > self.max_context:
            raise UsageError(
                f"a continuation would reach {longest} tokens, and max_context is "
                f"{self.max_context}: shorten it, or load with a larger max_context"
            )
        return score(self._handle, first, rest) if rest else []

    def encode(
        self,
        prompt: Prompt,
        *,
        images: Any = None,
        raw: bool = False,
        special_tokens: bool = True,
        tools: abc.Sequence[abc.Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: abc.Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Token ids for chat messages, or for text as the user's turn of a chat.

        Text skips the chat template with `raw=True`, and for a model that has none. Such text gets
        the tokenizer's own tokens, such as BOS, unless `special_tokens` is false.

        `tools` and `chat_template_kwargs` go to the template. The prompt ends where the answer
        begins, or without `add_generation_prompt` after the last message, or with
        `continue_final_message` inside it.

        `images` is a path, a file's bytes or a Pillow image, or a list of them. They come before
        text, or fill the `{"type": "image"}` parts of messages. Their ids carry the image, so the
        list may be sliced and joined to others, but not turned into an array.
        """
        options = PromptOptions(
            images=images,
            raw=raw,
            special_tokens=special_tokens,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        return self._prompter.encode(prompt, options)

    def decode(self, ids: Any, *, special_tokens: bool = False) -> str:
        """The text of a list or an array of ids, such as a step's `tokens`."""
        return self._prompter.decode(ids, special_tokens)

    def text_stream(
        self,
        stop: str | abc.Sequence[str] | None = None,
        *,
        after: Any = (),
        special_tokens: bool = False,
    ) -> TextStream:
        """Decodes one token at a time, up to a `stop` string. `after` is the prompt's ids."""
        return self._prompter.stream(stop, after, special_tokens)

    def generate(
        self,
        prompts: Prompt | abc.Sequence[Prompt],
        *,
        images: Any = None,
        n: int = 1,
        max_tokens: int | abc.Sequence[int] = 256,
        min_tokens: int | abc.Sequence[int] = 0,
        ignore_eos: bool | abc.Sequence[bool] = False,
        sampling: Sampling | abc.Sequence[Sampling] | None = None,
        stop: Stop | abc.Sequence[Stop] = (),
        json_schema: Any = None,
        regex: str | abc.Sequence[str | None] | None = None,
        top_log_probs: int = 0,
        raw: bool = False,
        sequences: Sequence | abc.Sequence[Sequence] | None = None,
        special_tokens: bool = True,
        tools: abc.Sequence[abc.Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: abc.Mapping[str, Any] | None = None,
    ) -> Generation:
        """Streams the new tokens of one prompt, or of a list of any number of them.

        A prompt ends at an end-of-turn id, a `stop` string, `max_tokens` or the end of the context.
        End-of-turn ids are ruled out before `min_tokens`, and end nothing with `ignore_eos`.
        `json_schema` or `regex` holds the text to that form. Each of these, and `sampling`, is one
        value for all prompts or a list with one for each; for `stop`, that is a list of lists.
        A prompt runs once for all of its `n` samples.

        Given `sequences`, the prompts continue them, and each is left holding its prompt and all
        but the last of the tokens that were streamed. `images` go with one prompt, as for `encode`.
        """
        many, top = each_prompt(prompts), self._checked_top(top_log_probs)
        options = PromptOptions(
            images=images,
            raw=raw,
            special_tokens=special_tokens,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template_kwargs=chat_template_kwargs,
        )
        order = Order(
            n=n,
            max_tokens=max_tokens,
            min_tokens=min_tokens,
            ignore_eos=ignore_eos,
            sampling=sampling,
            stop=stop,
            json_schema=json_schema,
            regex=regex,
            sequences=sequences,
        )
        jobs = make_jobs(self._handle, self._prompter, many, options, order)
        return Generation(self._handle, jobs, top)

    def wait_for_kernels(self) -> None:
        """Returns once the kernels of its `plans` are compiled, so that no step waits for them.

        `load` leaves those that are missing to compile in the background, while the model lives.
        """
        with self._handle.lock:
            backend = self._handle.engine().backend
        backend.wait_for_kernels()

    def update_weights(
        self, weights: abc.Mapping[str, Any] | abc.Iterable[tuple[str, Any]]
    ) -> None:
        """Replaces weights in place, after the queued steps, and returns once they are copied.

        Names and shapes are the checkpoint's or transformers'. Arrays are bf16, float16 or float32,
        on this GPU or the host. If any is refused, nothing changes. Open sequences keep their
        tokens, and run them again at their next step. The prefix cache is emptied.
        """
        named = None
        with suppress(TypeError, ValueError):
            named = dict(weights)
        if named is None or not all(isinstance(name, str) for name in named):
            raise UsageError(f"update_weights takes arrays by name, not {weights!r:.80}")
        with self._handle.residency() as residency:
            residency.update(named)

    def sleep(self) -> None:
        """Frees the device memory of the weights, the state and the arenas, until `wake`.

        The weights wait in host memory. Open sequences keep their tokens, as for `update_weights`.
        """
        with self._handle.residency(even_asleep=True) as residency:
            residency.sleep()

    def wake(self) -> None:
        """Undoes `sleep`, with no new capture. If memory is short, the model stays asleep."""
        with self._handle.residency(even_asleep=True) as residency:
            residency.wake()

    def close(self) -> None:
        """Waits for queued steps and frees the model's memory. Outputs stay readable."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
