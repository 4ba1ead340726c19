"""Prompting a language model with a user's text, and decoding its predictions."""

import torch
from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerFast

from harness.errors import UserError


def encode_prompt(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, *texts: str) -> BatchEncoding:
    """A user's text, or pair of texts, as Hugging Face's forward takes it."""
    inputs = tokenizer(*texts, return_tensors="pt", return_token_type_ids=model.config.type_vocab_size > 1)
    length = inputs.input_ids.shape[1]
    max_length = model.backbone.get_max_length(model.config.max_position_embeddings, tokenizer.pad_token_id)
    if length > max_length:
        raise UserError(f"the text has {length} tokens; the model takes {max_length} (max_position_embeddings)")
    return inputs.to(model.device)


@torch.no_grad()
def predict_masks(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, text: str, k: int
) -> list[list[tuple[str, float]]]:
    """The k likeliest words for each mask, with their probabilities."""
    inputs = encode_prompt(model, tokenizer, text)
    logits = model(**inputs)[0][inputs.input_ids == tokenizer.mask_token_id]
    probabilities, ids = logits[:, : len(tokenizer)].softmax(-1).topk(min(k, len(tokenizer)))
    return [
        [(tokenizer.decode(token).strip(), probability) for token, probability in zip(*top_k, strict=True)]
        for top_k in zip(ids.tolist(), probabilities.tolist(), strict=True)
    ]


def fill_masks(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, text: str, k: int) -> list[str]:
    """The text with each mask filled, then a line of the k best predictions for each."""
    text = text.replace("[MASK]", tokenizer.mask_token)
    if tokenizer.mask_token not in text:
        raise UserError("the text has no [MASK] to fill in")
    predictions = predict_masks(model, tokenizer, text, k)
    pieces = text.split(tokenizer.mask_token)
    filled = "".join(piece + best[0][0] for piece, best in zip(pieces, predictions, strict=False)) + pieces[-1]
    ranked = [", ".join(f"{word} {probability:.1%}" for word, probability in best) for best in predictions]
    return [filled, *(f"  [MASK] {number}: {line}" for number, line in enumerate(ranked, 1))]


def predict_middle_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, ids: list[int]) -> str:
    """The text, with the model's prediction for its middle token beside the true one."""
    middle, decode = len(ids) // 2, tokenizer.decode
    text = f"{decode(ids[:middle])} {tokenizer.mask_token} {decode(ids[middle + 1 :]).strip()}".strip()
    prediction = predict_masks(model, tokenizer, text, 1)[0][0][0]
    return text.replace(tokenizer.mask_token, f"[{prediction} | was: {decode(ids[middle]).strip()}]")


@torch.no_grad()
def generate_continuation(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, text: str, sequence_length: int, max_new_tokens: int
) -> str:
    """Greedy decoding until [SEP], with a context of at most the training `sequence_length`."""
    first, *prompt_ids, _ = encode_prompt(model, tokenizer, text).input_ids[0].tolist()
    banned_ids = [token for token in tokenizer.all_special_ids if token != tokenizer.sep_token_id]
    ids = list(prompt_ids)
    for _ in range(max_new_tokens):
        context = [first, *ids[max(0, len(ids) - (sequence_length - 3)) :]]
        input_ids = torch.tensor([context], device=model.device)
        # BERT's default token_type_ids end at max_position_embeddings, even without absolute positions.
        outputs = model(input_ids, token_type_ids=torch.zeros_like(input_ids), logits_to_keep=1)
        logits = outputs.logits[0, -1, : len(tokenizer)]
        logits[banned_ids] = -torch.inf
        if (token := int(logits.argmax())) == tokenizer.sep_token_id:
            break
        ids.append(token)
    return str(tokenizer.decode(ids)[len(tokenizer.decode(prompt_ids)) :])
