"""A small causal language model of presidents' speeches, with learned positions."""

get = {
    "task": "lm",
    "position_embedding_type": "absolute",
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "hidden_size": 64,
    "intermediate_size": 256,
    "tokenizer": "train",
    "vocab_size": 4096,
    "max_sentence_len": 32,
    "batch_size": 16,
    "packing": True,
    "epochs": 1000,
    "learning_rate": 0.002,
    "adaptive_lr": "wsd",
    "output_bias_start": "unigram",
    "early_stopping": 3,
}
