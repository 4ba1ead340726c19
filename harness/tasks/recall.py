"""`task=recall`: a probe's sequences, new at every step, with no data to read and no tokenizer to learn."""

import zlib

import numpy as np
import torch
from numpy.random import Generator
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from data import Array, Draw, Examples, Metrics, Scored, Task
from harness.code.user_code import load_user_class
from harness.config.settings import Settings
from harness.errors import UserError
from harness.files import digest
from harness.tasks.probes import NOT_ASKED, PROBES, Probe
from harness.text.history import History, Testing
from harness.text.tokenizer import SPECIAL
from model import DabertForMaskedLM, DabertLMHeadModel, Model

# A sequence's own checksum gives it its split, so no test sequence is ever trained on.
SPLIT_BY_CHECKSUM = np.array(["test", "validation", "train", "train", "train", "train", "train", "train"])
MAX_ATTEMPTS = 1000


def get_splits(tokens: Array) -> Array:
    """The split of each of these (B, T) sequences."""
    checksums = np.array(list(map(zlib.crc32, np.ascontiguousarray(tokens, np.int64))))
    return SPLIT_BY_CHECKSUM[checksums % len(SPLIT_BY_CHECKSUM)]


def build_examples(tokens: Array, labels: Array) -> Examples:
    is_scored = labels != NOT_ASKED
    weights = (is_scored / is_scored.sum()).astype(np.float32)
    return Examples(tokens, np.zeros_like(tokens), np.ones_like(is_scored), labels * is_scored, weights)


def numbers_as_tokens(count: int) -> PreTrainedTokenizerFast:
    """So that a saved model has a tokenizer, and `predict` and `plot` take sequences such as "3 70 5 66 3"."""
    words = [*map(str, range(count)), *SPECIAL.values()]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, SPECIAL["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL)


class Recall(Task):
    model_class: type[Model] = DabertForMaskedLM
    packed = True
    judged_by = "accuracy"

    def __init__(self, settings: Settings, history: History | None = None, testing: Testing | None = None) -> None:
        super().__init__(settings, history, testing)
        probe_class = PROBES.get(settings.probe) or load_user_class(settings.probe, Probe)  # type: ignore[type-abstract]
        self.probe = probe_class(settings.level)
        if settings.is_decoder:
            self.model_class = DabertLMHeadModel
        self.tokenizer = numbers_as_tokens(self.probe.vocabulary)
        (tokens,), (labels,) = self.sample_sequences("test", np.random.default_rng(0), 1)
        self.length, self.question_count = len(tokens), int((labels != NOT_ASKED).sum())
        self.fingerprint = digest("recall", tokens.tolist(), labels.tolist())
        self.held_out_sequences: dict[tuple[str, int], tuple[Array, Array]] = {}
        if settings.position_embedding_type == "absolute" and self.length > settings.max_position_embeddings:
            raise UserError(f"level={settings.level} has sequences of {self.length}, more than max_position_embeddings")

    def format_data_summary(self) -> list[str]:
        name = type(self.probe).__name__
        return [
            f"Data: the probe {name} at level {self.settings.level}: new sequences of {self.length} tokens, "
            f"each with {self.question_count} questions; a vocabulary of {self.probe.vocabulary}"
        ]

    def config(self) -> dict[str, object]:
        return {"is_decoder": self.settings.is_decoder}

    def size(self, split: str) -> int:
        settings = self.settings
        batches = {"test": settings.test_epochs, "validation": min(settings.test_epochs, settings.validation_batches)}
        return batches[split] * settings.test_batch_size if split in batches else 100_000  # a nominal pass

    def get_label_multiple(self, sequences: int) -> int:
        return sequences * self.question_count

    def sample_sequences(self, split: str, random: Generator, count: int) -> tuple[Array, Array]:
        """Rejection sampling: tokens and labels of the first `count` sequences that belong to `split`."""
        tokens, labels = [], []
        missing_count = count
        for _ in range(MAX_ATTEMPTS):
            # A quarter is rejected in training, so half as many again mostly make one attempt enough.
            new_tokens, new_labels = self.probe.sample_batch(random, missing_count * 3 // 2)
            accepted = np.flatnonzero(get_splits(new_tokens) == split)[:missing_count]
            tokens.append(new_tokens[accepted])
            labels.append(new_labels[accepted])
            missing_count -= len(accepted)
            if not missing_count:
                return np.concatenate(tokens).astype(np.int64), np.concatenate(labels).astype(np.int64)
        raise UserError(f"probe={self.settings.probe} has too few distinct sequences to fill the {split} split")

    def get_training_examples(self, step: int) -> Examples:
        random = np.random.default_rng([self.settings.seed, step])
        return build_examples(*self.sample_sequences("train", random, self.settings.batch_size))

    def examples(self, split: str, sequences: Array, draw: Draw) -> Examples:
        """Each held-out sequence has its own generator, so that a split does not depend on the batch size."""
        seeds = [int(uniform * 2**53) for uniform in draw(1)[:, 0]]
        tokens, labels = zip(*(self.get_held_out_sequence(split, seed) for seed in seeds), strict=True)
        return build_examples(np.concatenate(tokens), np.concatenate(labels))

    def get_held_out_sequence(self, split: str, seed: int) -> tuple[Array, Array]:
        """Cached, since only one sequence in eight belongs to a held-out split."""
        if (split, seed) not in self.held_out_sequences:
            self.held_out_sequences[split, seed] = self.sample_sequences(split, np.random.default_rng(seed), 1)
        return self.held_out_sequences[split, seed]

    def metrics(self, split: str, examples: list[Examples], scored: Scored) -> Metrics:
        answers = np.concatenate([batch.labels[batch.weights > 0] for batch in examples])
        is_correct = scored.guesses[:, 0] == answers
        return Metrics(
            rows=self.size(split),
            loss=float(scored.losses.mean(dtype=float)),
            fingerprint=digest(self.fingerprint, answers.tolist()),
            scores={"accuracy": float(is_correct.mean())},
            shortfalls=1.0 - is_correct,
            majority_accuracy=self.probe.chance,
        )

    @staticmethod
    @torch.no_grad()
    def predict(model: Model, tokenizer: PreTrainedTokenizerBase, settings: Settings, texts: list[str]) -> list[str]:
        ids = tokenizer(" ".join(texts), return_tensors="pt").input_ids
        if not ids.numel() or tokenizer.unk_token_id in ids:
            raise UserError(
                f"a probe's sequence is whole numbers below {tokenizer.pad_token_id}, with spaces between them"
            )
        return [tokenizer.decode(model(ids.to(model.device)).logits[0, -1].argmax())]
