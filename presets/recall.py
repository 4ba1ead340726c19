"""Generated probes that only an attention with scores can solve. Set probe and level; is_decoder=True is causal."""

get = {
    "task": "recall",
    "probe": "associative",
    "level": 2,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "position_embedding_type": "relative",
    "value_start_range": 0.05,
    "head_start": "identity",
    "epochs": 600,
    "optimizer": "muon",
    "learning_rate": 0.01,
    "position_rate_factor": 3,  # faster, positions settle on a blind guess before the scores have begun
    "weight_decay": 0.2,
    "adaptive_lr": "wsd",
    "warmup": 30,  # steps, however long the run: a slower start also settles on the blind guess
    "decay_share": 0.15,
    "max_grad_norm": 1.0,
    "validate_every": 25,
    "validation_batches": 4,
    "test_epochs": 16,
    "target_score": 0.99,
    "if level=1": {"batch_size": 128},  # with so few facts a blind guess pays well, and small batches stay with it
    "if probe=fuzzy,nearest": {
        "epochs": 700,
        "warmup": 35,
        "decay_share": 0.3,
        "learning_rate": 0.005,
        "position_rate_factor": 10,
    },
    "if probe=nearest": {"weight_decay": 0.01},
}
