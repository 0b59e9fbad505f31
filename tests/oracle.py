"""The accuracy rule, held against logits that transformers computed."""

from dataclasses import dataclass

import numpy as np

MEDIAN_RATIO = 1.5
WORST_RATIO = 3.0


@dataclass(frozen=True)
class Oracle:
    """A float32 run of transformers, and how far its own bfloat16 run strayed from it."""

    tokens: list[int]
    logits: np.ndarray  # float32 [positions, columns]
    bf16_errors: np.ndarray  # [positions]
    columns: np.ndarray | None = None  # The vocabulary ids that `logits` keeps; None for all.
    dense: bool = True  # With experts, a near tie in one router can spoil a single position.

    def errors(self, logits):
        """The relative L2 error at each position of `logits`, [positions, vocabulary]."""
        logits = np.asarray(logits)
        if self.columns is not None:
            logits = logits[:, self.columns]
        return relative_errors(logits, self.logits)

    def passes(self, logits):
        errors = self.errors(logits)
        return bool(
            np.median(errors) <= MEDIAN_RATIO * np.median(self.bf16_errors)
            and errors.max() <= (WORST_RATIO * self.bf16_errors.max() if self.dense else np.inf)
        )

    def check(self, logits):
        errors = self.errors(logits)
        assert self.passes(logits), (
            f"median error {np.median(errors):.3g} "
            f"(at most {MEDIAN_RATIO * np.median(self.bf16_errors):.3g}), "
            f"worst {errors.max():.3g} at position {errors.argmax()} "
            f"(at most {WORST_RATIO * self.bf16_errors.max():.3g})"
        )

    def save(self, path):
        np.savez_compressed(path, **{k: v for k, v in vars(self).items() if v is not None})

    @classmethod
    def load(cls, path):
        with np.load(path) as saved:
            return cls(**{**saved, "tokens": saved["tokens"].tolist()})


def relative_errors(actual, expected):
    assert actual.shape == expected.shape, f"logits are {actual.shape}, expected {expected.shape}"
    expected = expected.astype(np.float64)
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
