"""Four news topics, from scratch, with RoBERTa's tokenizer."""

get = {
    "task": "classify",
    "dataset": "fancyzhx/ag_news",
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "tokenizer": "FacebookAI/roberta-base",
    "max_sentence_len": 128,
    "position_embedding_type": "absolute",
    "passes": 3,
    "learning_rate": 0.0003,
    "adaptive_lr": "linear",
    "warmup": 0.1,
    "max_grad_norm": 1.0,
}
