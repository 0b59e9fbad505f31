"""The kernels at both ends of a step: the one that publishes it, and the sampler."""

from mir_graph.graph.expr import Expr, ceil_div, minimum, round_up
from mir_graph.ops.log_probs import LogProbs
from mir_graph.ops.sample import MOST_OFFSETS, Sample
from mir_graph.ops.step import BeginStep, SeenTokens
from mir_graph.planner.context import Context, Group
from mir_graph.planner.launch import Argument, Launch, Message, Scalar, kernel, read, update, write

_SCAN, _SELECT, _DRAW = range(3)
_SAMPLE_THREADS, _PER_THREAD, _BINS = 256, 8, 2048
_MAX_MESSAGE_WORDS = 960  # keeps the kernel's parameters within 4 KB


def begin_step(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, BeginStep)
    tokens = context.most(op.tokens)
    # Room for a usual step. A rebind costs more with every byte that goes by value.
    words = min(_MAX_MESSAGE_WORDS, 6 * tokens + 6)
    threads = min(1024, round_up(tokens, 32))
    results = "ids positions slots window_slots state_rows lengths query_starts output_rows"
    results += " sample_rows count"
    arguments: dict[str, Argument] = {
        "message": Message(op.message, words),
        "staged": write("@message"),
        "last_tokens": read(op.last_tokens),
        "shifts": read(op.shifts),
        "relay": read(op.relay),
        "given": read(op.given),
        "axis_positions": update(op.axis_positions),
        "page_table": update(op.page_table),
        "window_table": update(op.window_table),
        "slot_tokens": update(op.slot_tokens),
        **{name: write(getattr(op, name)) for name in results.split()},
        "table_width": Scalar(t.page_table.width),
        "sequences": Scalar(op.sequences),
        "tokens": Scalar(op.tokens),
        "every_position": Scalar(op.every_position),
    }
    variant = kernel("begin_step", THREADS=threads, WORDS=words, PAGE_SLOTS=t.slot_tokens.width)
    reason = f"takes the step's description by value, up to {words} words"
    scratch = {"@message": t.message.largest_bytes(context.ranges)}
    return [Launch(variant, (1, 1, 1), (threads, 1, 1), arguments, reason, scratch=scratch)]


def seen_tokens(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, SeenTokens)
    words = 4096
    arguments: dict[str, Argument] = {
        "slot_tokens": read(op.slot_tokens),
        "page_table": read(op.page_table),
        "state_rows": read(op.state_rows),
        "lengths": read(op.lengths),
        "seen": write(op.out),
        "table_width": Scalar(t.page_table.width),
        "width": Scalar(t.out.width),
    }
    variant = kernel("seen_tokens", THREADS=1024, WORDS=words, PAGE_SLOTS=t.slot_tokens.width)
    grid = (t.out.rows, ceil_div(t.out.width, words), 1)
    return [Launch(variant, grid, (1024, 1, 1), arguments, "marks each sequence's own tokens")]


def sample(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, Sample)
    most, vocab = context.most(t.out.rows), t.logits.width
    per_thread = _PER_THREAD * (1 if most <= 16 and not context.options.invariant else 2)
    blocks = ceil_div(vocab, _SAMPLE_THREADS * per_thread)
    parts, states = f"@parts{group.anchor}", f"@states{group.anchor}"

    def launch(
        stage: int, needed: int | Expr, reason: str, by_mass: int = 0, level: int = 0
    ) -> Launch:
        selects = stage == _SELECT
        inputs = "logits logit_rows state_rows lengths settings allowed seen offsets slot_tokens"
        arguments: dict[str, Argument] = {
            **{name: read(getattr(op, name)) for name in inputs.split()},
            "page_table": read(op.page_table),
            "out": write(None if selects else op.out),
            "log_probs": write(None if selects else op.log_probs),
            "sampled_log_probs": write(None if selects else op.sampled_log_probs),
            "last_tokens": update(None if selects else op.last_tokens),
            "parts": write(parts),
            "states": (write if stage == _SCAN else update)(states),
            "histograms": update("@histograms" if selects else None),
            "counters": update("@arrivals"),
            "vocab": Scalar(vocab),
            "table_width": Scalar(t.page_table.width if t.page_table else 0),
            "by_mass": Scalar(by_mass),
            "level": Scalar(level),
        }
        return Launch(
            kernel(
                "sample",
                THREADS=_SAMPLE_THREADS,
                PER_THREAD=per_thread,
                STAGE=stage,
                MOST_OFFSETS=MOST_OFFSETS,
                PAGE_SLOTS=t.slot_tokens.width if t.slot_tokens else 1,
            ),
            (blocks * minimum(needed, 1), t.out.rows, 1),
            (_SAMPLE_THREADS, 1, 1),
            arguments,
            reason,
            scratch={parts: 16 * most * blocks, states: 24 * most},
            counters={"@arrivals": 4 * most}
            | ({"@histograms": 8 * _BINS * most} if selects else {}),
        )

    launches = [launch(_SCAN, 1 - op.skipped, "finds the best token, which ends a greedy step")]
    if op.settings:
        for by_mass, (name, needed) in enumerate(
            [("top-k", op.any_top_k), ("top-p", op.any_top_p)]
        ):
            reason = f"narrows down the {name} threshold; disabled unless a sequence uses {name}"
            launches += [launch(_SELECT, needed, reason, by_mass, level) for level in range(3)]
        launches.append(
            launch(_DRAW, op.any_random, "draws a token; disabled while all are greedy")
        )
    return launches


def log_probs(context: Context, group: Group) -> list[Launch]:
    op, t = context.anchor(group, LogProbs)
    most, vocab, per_thread = context.most(t.out.rows), t.logits.width, 2 * _PER_THREAD
    blocks = ceil_div(vocab, _SAMPLE_THREADS * per_thread)
    arguments: dict[str, Argument] = {
        "logits": read(op.logits),
        "logit_rows": read(op.logit_rows),
        "targets": read(op.targets),
        "tokens": write(op.tokens),
        "out": write(op.out),
        "lists": write("@lists"),
        "sums": write("@sums"),
        "counters": update("@arrivals"),
        "vocab": Scalar(vocab),
        "top": Scalar(op.top),
    }
    return [
        Launch(
            kernel("log_probs", THREADS=_SAMPLE_THREADS, PER_THREAD=per_thread),
            (blocks, t.out.rows, 1),
            (_SAMPLE_THREADS, 1, 1),
            arguments,
            "reads each row of logits once",
            scratch={"@lists": 8 * most * blocks * op.top, "@sums": 8 * most * blocks},
            counters={"@arrivals": 4 * most},
        )
    ]
