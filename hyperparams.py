"""The experiment that `python main.py` runs. Edit a value here, or override it: `python main.py seed=1`.

"auto" depends on the job: harness/config/recipes.py has its values, and a run prints what each one became. Loaded
weights bring their own attention, sizes and tokenizer. An absent key takes classic BERT's value; docs/settings.md lists
all keys.
"""

get = {
    # The attention under test
    "attention_type": "auto",  # "actual" (the dot product), "custom", "custom_with_values", "file.py:Class", ...
    "DNN_layers": "auto",  # linear layers in the DNN
    "layer_factor": "auto",  # its hidden width, as a multiple of the head size
    "DNN_layer_sizes": "auto",  # or, in place of those two, its hidden widths, such as [64, 64]
    "DNN_start": "auto",  # what the DNN computes at initialisation: "dot_product" or "distance"
    "num_encoding_heads": "auto",  # heads of each layer that use the attention under test; None is all
    "context-size": "auto",  # a token sees at most this many positions to either side; None is no limit
    "position_embedding_type": "auto",  # "relative", "absolute", "rotary", "alibi", "disentangled" or "none"
    # The model: small enough for a laptop
    "model_type": "auto",  # "bert", "roberta", "modernbert" or "llama"
    "num_hidden_layers": "auto",
    "hidden_size": "auto",
    "num_attention_heads": "auto",
    "intermediate_size": "auto",
    "vocab_size": "auto",
    "hidden_act": "auto",
    "disable_bias": "auto",
    "hidden_dropout_prob": "auto",
    "attention_probs_dropout_prob": 0.0,
    "classifier_dropout": None,
    # Its initialisation
    "initializer_range": "auto",
    "value_start_range": 0.1,  # the standard deviation of the value and output matrices
    "head_start": "auto",  # "identity" or "random": the word head's dense layer
    "output_bias_start": "auto",  # "unigram" (the log frequency of each token) or "zero": its bias
    "position_start": "sinusoid",  # only for "absolute" positions
    # The data
    "task": "mlm",  # or "lm", "classify", "qa", "recall"
    "dataset": "sotu",  # or "sympy", a text, CSV, JSON Lines or Parquet file, a directory, or a Hub id
    "tokenizer": "auto",  # "train" learns one from the training split. Or a Hub id or a directory
    "max_sentence_len": "auto",  # tokens in a sequence
    "packing": True,  # fill every sequence, instead of beginning one for each text
    "masking_rate": "auto",  # in training; tests always mask 15%
    "next_sentence_prediction": False,
    "predictions_per_mask": 5,  # the k of top-k accuracy and of `predict`
    # Training
    "epochs": "auto",  # optimiser steps, not passes over the data
    "test_epochs": 100,  # the maximum number of test batches
    "batch_size": 32,
    "optimizer": "auto",  # "muon" or "adamw"
    "learning_rate": "auto",  # the peak of the schedule
    "position_rate_factor": "auto",  # multiplies learning_rate for relative positions
    "weight_decay": "auto",
    "adaptive_lr": "wsd",  # warmup, stable, decay. Or "linear", "cosine", None
    "warmup": 0.05,  # the fraction of the run that warms up
    "decay_share": 0.6,  # and the fraction that decays
    "max_grad_norm": 1.0,
    "keep_best": True,  # restore the best weights if the last are significantly worse, and stop on overfitting
    "early_stopping": None,  # stop after this many validations without a new best
    "gradient_checkpointing": False,
    "seed": 0,
    # Files
    "run_dir": "",  # empty: a new directory under runs/
    "save_model_weights": True,
    "save_weights_path": "",  # empty: model/ in the run's directory
    "load_weights_path": "",  # a run, a saved model or a Hub id to start from
}
