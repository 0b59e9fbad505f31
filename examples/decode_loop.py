"""The smallest decode loop of your own: a prompt, then one step for each token."""

import sys

import mir_graph as mg


def answer(model: mg.Model, prompt: str, max_tokens: int = 32) -> list[int]:
    tokens: list[int] = []
    with model.sequence() as sequence:
        output = model.step({sequence: model.encode(prompt)})
        while len(tokens) < max_tokens:
            # Queue the next step before reading this one, so that the GPU never waits for us.
            # None feeds the sampled token on the device.
            following = model.step({sequence: None})
            token = int(output.tokens.numpy()[0])
            if token in model.end_of_turn_ids:
                break
            tokens.append(token)
            output = following
    return tokens


if __name__ == "__main__":
    with mg.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        print(model.decode(answer(model, "What is the capital of France?")))
        print(model.stats)
