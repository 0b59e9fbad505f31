"""A PyTorch loop with a sampler of its own. Logits reach it, and tokens return, without a copy."""

import sys

import torch

import mir_graph as mg


def sample(logits: torch.Tensor, sigmas: float) -> torch.Tensor:
    """Draws among the tokens within some standard deviations of the best one."""
    floor = logits.max(-1, keepdim=True).values - sigmas * logits.std(-1, keepdim=True)
    return torch.multinomial(logits.masked_fill(logits < floor, -torch.inf).softmax(-1), 1)


def answer(model: mg.Model, prompt: list[int], steps: int, sigmas: float = 0.5) -> list[int]:
    chosen, tokens = [], prompt
    with model.sequence() as sequence:
        for _ in range(steps):
            logits = torch.from_dlpack(model.step({sequence: tokens}).logits)
            tokens = sample(logits, sigmas)[0]  # stays on the device
            chosen.append(tokens)
    return torch.cat(chosen).tolist()


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
    on_gpu = torch.cuda.is_available()
    options = {"stream": torch.cuda.current_stream()} if on_gpu else {"backend": "reference"}
    with mg.load(name, **options) as model:
        print(model.decode(answer(model, model.encode("Name three colours."), steps=24)))
