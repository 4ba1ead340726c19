"""What "auto" becomes. Every recipe whose predicate matches the job applies, and later ones override earlier ones."""

from collections.abc import Callable, Mapping

Values = dict[str, object]
Predicate = Callable[[Mapping[str, object]], object]

# The presets build on these two as well.
SMALL_MODEL: Values = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "intermediate_size": 512,
    "vocab_size": 4096,
    "tokenizer": "train",
    "hidden_dropout_prob": 0.0,
    "optimizer": "muon",
}
PRETRAINING: Values = {
    "position_embedding_type": "relative",
    "masking_rate": 0.45,
    "epochs": 1000,
    "learning_rate": 4e-3,
    "position_rate_factor": 30,
    "weight_decay": 0.1,
}

# An "auto" key that no matching recipe names takes its default from `Settings`.
RECIPES: list[tuple[Predicate, Values]] = [
    (lambda job: True, SMALL_MODEL | PRETRAINING),
    (lambda job: job["model_type"] == "modernbert", {"position_embedding_type": "rotary"}),
    (
        lambda job: job["model_type"] == "modernbert" and job["task"] == "mlm" and not job["load_model_weights"],
        {"learning_rate": 3e-3, "initializer_range": 0.06},  # with smaller weights it stays long at the unigram loss
    ),
    (lambda job: job["model_type"] != "llama", {"head_start": "identity", "output_bias_start": "unigram"}),
    (lambda job: job["model_type"] == "llama", {"position_embedding_type": "rotary", "hidden_act": "silu"}),
    (
        lambda job: job["task"] in ("classify", "qa"),
        {
            "max_sentence_len": 256,
            "passes": 2,
            "fewest_steps": 200,
            "optimizer": "adamw",
            "learning_rate": 1e-3,
            "hidden_dropout_prob": 0.1,
        },
    ),
    (
        lambda job: job["task"] == "recall",
        {
            "epochs": 600,
            "batch_size": 32,
            "learning_rate": 0.01,
            "position_rate_factor": 3,  # higher, and the position bias converges to chance before the scores learn
            "weight_decay": 0.2,
            "warmup": 30,  # steps, however long the run: a longer warm-up also converges to chance accuracy
            "decay_share": 0.15,
            "initializer_range": 0.02,
            "value_start_range": 0.05,
        },
    ),
    (
        lambda job: job["task"] == "recall" and job["probe"] in ("associative", "overwritten") and job["level"] != 1,
        # With smaller queries and keys, only softmax attention leaves the plateau at chance in time.
        {"initializer_range": 0.08, "value_start_range": None},
    ),
    (
        lambda job: job["task"] == "recall" and job["level"] == 1,
        {"batch_size": 128},  # with so few keys guessing scores well, and small batches stay on that plateau
    ),
    (
        lambda job: job["task"] == "recall" and job["probe"] in ("fuzzy", "nearest"),
        {"epochs": 700, "warmup": 35, "decay_share": 0.3, "learning_rate": 0.005, "position_rate_factor": 10},
    ),
    (
        lambda job: job["task"] == "recall" and job["probe"] == "nearest",
        {"weight_decay": 0.01},
    ),
    (
        lambda job: job["load_model_weights"],  # the learning rate then follows `get_fine_tuning_rate`
        {"optimizer": "adamw", "position_rate_factor": 10, "weight_decay": 0.01, "masking_rate": 0.15},
    ),
]


def get_recipe(job: Mapping[str, object]) -> Values:
    return {key: value for predicate, recipe in RECIPES if predicate(job) for key, value in recipe.items()}


def get_fine_tuning_rate(hidden_size: int) -> float:
    """BERT-base's usual learning rate, and more for narrower models."""
    return float(3e-5 * (768 / hidden_size) ** 1.5)


def get_size_settings(size: int) -> Values:
    """The model dimensions that `size` stands for. The head size is always 32."""
    return {
        "num_hidden_layers": size,
        "hidden_size": 64 * size,
        "num_attention_heads": 2 * size,
        "intermediate_size": 256 * size,
    }


def get_size_steps(size: int) -> int:
    return 250 * size**2
