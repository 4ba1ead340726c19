"""A probe and a task of your own, each named by its path.

python main.py --preset recall probe=examples/own_task.py:Successor
python main.py --preset recall task=examples/own_task.py:FirstToken
"""

import numpy as np
from numpy.random import Generator

from data import Array, Draw, Examples, Metrics, Scored, Task, unscored
from harness.files import digest
from harness.tasks.probes import NOT_ASKED, Probe
from harness.tasks.recall import numbers_as_tokens
from model import DabertForMaskedLM


class Successor(Probe):
    """Twelve different tokens, then one of them again. The answer is the token that came after it."""

    vocabulary = 64
    chance = 1 / 11

    def row(self, random: Generator) -> tuple[Array, Array]:
        tokens, asked = random.permutation(self.vocabulary)[:12], random.integers(11)
        return np.append(tokens, tokens[asked]), np.append(np.full(12, NOT_ASKED), tokens[asked + 1])


class FirstToken(Task):
    """At the end of a row of random tokens, name the first."""

    model_class = DabertForMaskedLM
    tokenizer = numbers_as_tokens(32)
    judged_by = "accuracy"

    def size(self, split: str) -> int:
        return 100_000 if split == "train" else 200

    def examples(self, split: str, rows: Array, draw: Draw) -> Examples:
        examples = unscored(list((32 * draw(8)).astype(int)), self.tokenizer.pad_token_id)
        examples.labels[:, -1] = examples.ids[:, 0]
        examples.weights[:, -1] = 1 / len(rows)
        return examples

    def metrics(self, split: str, examples: list[Examples], scored: Scored) -> Metrics:
        answers = np.concatenate([some.labels[:, -1] for some in examples])
        hits = scored.guesses[:, 0] == answers
        scores: dict[str, float | None] = {"accuracy": float(hits.mean())}
        return Metrics(len(hits), float(scored.losses.mean()), digest(answers.tolist()), scores, shortfalls=1.0 - hits)
