"""A scheduler of your own: requests join and leave between steps, and prompts go in as chunks
beside the other requests' single tokens. Every step is a rebind of one of the same two graphs."""

import sys
from collections import deque
from dataclasses import dataclass, field

import mir_graph as mg

STEP_TOKENS = 32  # a long prompt delays the other requests by no more than this


@dataclass(eq=False)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: mg.Sampling | None = None
    answer: list[int] = field(default_factory=list)

    @property
    def room(self) -> int:
        """The KV tokens that it may come to hold, in whole pages of 16."""
        return 16 * mg.ceil_div(len(self.prompt) + self.max_tokens, 16)


def serve(model: mg.Model, requests: list[Request]) -> None:
    waiting, running = deque(requests), dict[mg.Sequence, Request]()
    pool = model.free_kv_tokens
    while waiting or running:
        while waiting and len(running) < model.max_batch:
            # Admit a request only if all could then run to their limits.
            if running and sum(r.room for r in (*running.values(), waiting[0])) > pool:
                break
            request = waiting.popleft()
            running[model.sequence(request.sampling)] = request

        inputs = {sequence: None for sequence, request in running.items() if request.answer}
        room = max(1, STEP_TOKENS - len(inputs))
        for sequence, request in running.items():
            if room and not request.answer:
                inputs[sequence] = request.prompt[len(sequence) : len(sequence) + room]
                room -= len(inputs[sequence])
        output = model.step(inputs)

        for sequence, token in zip(inputs, output.tokens.numpy().tolist(), strict=True):
            request = running[sequence]
            if len(sequence) < len(request.prompt):
                continue  # still in the prompt
            request.answer.append(token)
            if token in model.end_of_turn_ids or len(request.answer) == request.max_tokens:
                del running[sequence]
                sequence.close()


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    questions = [f"What is the capital of {land}?" for land in ("France", "Peru", "Japan", "Kenya")]
    with mg.load(name, max_batch=3) as model:
        requests = [Request(model.encode(question), 16) for question in questions]
        serve(model, requests)
        for request in requests:
            print(model.decode(request.answer))
        print(model.stats)
