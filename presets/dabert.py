"""DABERT's reference experiment: BERT-base, trained the classic way on short sentences. Meant for a GPU."""

get = {
    "dataset": "embedding-data/simple-wiki",
    "epochs": 50000,
    "test_epochs": 100,
    "batch_size": 32,
    "max_sentence_len": 32,
    "learning_rate": 2e-5,
    "attention_type": "actual",
    "DNN_layers": 10,
    "layer_factor": 2,
}
