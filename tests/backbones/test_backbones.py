"""Each backbone against Hugging Face's own model, on tiny random weights. The trained ones are in test_trained.py."""

import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

import main
from attention import Attention
from data import to_batch, unscored
from harness.check import checks
from harness.config.catalogue import CATALOGUE
from harness.config.loader import Config
from harness.errors import UserError
from harness.run import export, models, variants
from harness.run.saved import SavedModel, normalize_config, open_for_inference
from harness.run.setup import Setup
from harness.tasks import get_task_class
from harness.text.prompts import generate_continuation, predict_masks
from harness.text.tokenizer import load_tokenizer, train_tokenizer
from harness.train.evaluate import evaluate
from harness.train.fast_path import FastPath
from harness.train.machine import make_cpu_machine
from model import DabertLMHeadModel
from tests.helpers import ROOT, TINY, write_config

SIZES = {
    "vocab_size": 320,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}  # fmt: skip
NO_SPECIAL_IDS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
STOCK = {
    "bert": (transformers.BertForMaskedLM, {}),
    "roberta": (transformers.RobertaForMaskedLM, {"pad_token_id": 0, "type_vocab_size": 1}),
    "modernbert": (transformers.ModernBertForMaskedLM, {"pad_token_id": 0, "local_attention": 6, **NO_SPECIAL_IDS}),
    "llama": (
        transformers.LlamaForCausalLM,
        {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": LLAMA_3_ROPE},
    ),
}
NEW_BACKBONES = list(STOCK)[1:]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def build_stock(model_type):
    model_class, values = STOCK[model_type]
    torch.manual_seed(0)
    return model_class(model_class.config_class(**SIZES, **copy.deepcopy(values), initializer_range=0.2)).eval()


def make_examples():
    examples = unscored([list(range(10, 29)), [40, 41, 42], list(range(50, 58))], 0)
    return examples._replace(labels=examples.ids, weights=(examples.mask / examples.mask.sum()).astype(np.float32))


def compute_logits(model):
    examples = make_examples()
    ids, mask = torch.from_numpy(examples.ids), torch.from_numpy(examples.mask)
    return model(input_ids=ids, attention_mask=mask.long()).logits[mask]


def select_backbone(settings, model_type):
    positions = "absolute" if model_type == "roberta" else "rotary"
    task = "lm" if model_type == "llama" else "mlm"
    return settings.apply_overrides(model_type=model_type, position_embedding_type=positions, task=task)


@pytest.fixture(scope="module")
def stock_directories(tmp_path_factory, sentences):
    tokenizer, root = train_tokenizer(sentences, 320), tmp_path_factory.mktemp("stock")
    for model_type in STOCK:
        build_stock(model_type).save_pretrained(root / model_type)
        tokenizer.save_pretrained(root / model_type)
    return root


@pytest.mark.parametrize("name", ["actual", "custom", "kv_shift"])
@pytest.mark.parametrize("model_type", NEW_BACKBONES)
def test_loaded_weights_give_stock_logits_in_forward_and_fast_path(stock_directories, model_type, name):
    model = load_swapped(stock_directories / model_type, attention_type=name).model.eval()
    expected = compute_logits(build_stock(model_type))
    torch.testing.assert_close(compute_logits(model), expected, **CLOSE)
    torch.testing.assert_close(FastPath(model)(to_batch(make_examples())).logits[: len(expected)], expected, **CLOSE)


def load_swapped(directory, **overrides):
    saved = SavedModel.find(str(directory))
    settings = saved.build_settings(overrides)
    config = models.build_config(settings, load_tokenizer(saved.location), **saved.get_head_config())
    return models.load_model(get_task_class(settings).model_class, config, saved.location, 0)


@pytest.mark.parametrize(
    ("changes", "kept_indices", "new_names"),
    [
        ({"attention_type": "positions_only"}, [2], set()),
        ({"attention_type": "synthesizer"}, [0, 2], {"to_positions"}),
        ({"position_embedding_type": "relative"}, [0, 1, 2], {"offset_bias"}),
    ],
)
def test_modernbert_loads_each_projection_that_swap_keeps(stock_directories, changes, kept_indices, new_names):
    loaded = load_swapped(stock_directories / "modernbert", **changes)
    assert {name.rpartition(".")[2] for name in loaded.missing_keys} == new_names
    expected = build_stock("modernbert").model.layers[0].attn.Wqkv.weight.chunk(3)
    for index in kept_indices:
        assert torch.equal(loaded.model.get_attentions()[0].get_projections()[index].weight, expected[index])


@pytest.mark.parametrize("model_type", STOCK)
def test_variant_that_wraps_projections_gets_trained_ones(stock_directories, model_type, tmp_path):
    (tmp_path / "wrapped.py").write_text(
        "import torch\nfrom attention import Attention\n\nclass Wrapped(Attention):\n"
        "    def projection(self, name, usual):\n        return torch.nn.Sequential(usual)\n"
    )
    model = load_swapped(stock_directories / model_type, attention_type=f"{tmp_path}/wrapped.py:Wrapped").model
    torch.testing.assert_close(compute_logits(model.eval()), compute_logits(build_stock(model_type)), **CLOSE)


def test_grouped_query_keeps_first_trained_head_of_each_group(stock_directories):
    key = load_swapped(stock_directories / "bert", attention_type="grouped_query").model.get_attentions()[0].key
    trained = build_stock("bert").bert.encoder.layer[0].attention.self.key.weight
    assert torch.equal(key.weight, torch.cat([trained[:6], trained[12:18]]))


def test_prompt_beyond_robertas_positions_is_refused(stock_directories):
    model, tokenizer = load_swapped(stock_directories / "roberta").model, load_tokenizer(stock_directories / "roberta")
    longest = "[MASK]" * (model.config.max_position_embeddings - 3)
    assert len(predict_masks(model, tokenizer, longest, 1)) == 509
    with pytest.raises(UserError, match="the model takes 511"):
        predict_masks(model, tokenizer, longest + "[MASK]", 1)


@pytest.mark.parametrize(("model_type", "expected"), [("modernbert", 0.0), ("llama", 0.0), ("roberta", 0.1)])
def test_fine_tuning_keeps_dropout_of_weights_unless_it_is_set(stock_directories, model_type, expected):
    path = str(stock_directories / model_type)
    for overrides, rate in [({}, expected), ({"attention_probs_dropout_prob": 0.2}, 0.2)]:
        requested = Config.open("glue").build_settings({"load_weights_path": path} | overrides)
        assert SavedModel.find(path).apply_to_settings(requested).attention_probs_dropout_prob == rate


def test_modernbert_that_is_swapped_back_is_saved_with_stock_weights(stock_directories, tmp_path):
    tokenizer, record = load_tokenizer(stock_directories / "modernbert"), Mock(settings={})
    for source, name in [(stock_directories / "modernbert", "kv_shift"), (tmp_path / "kv_shift", "actual")]:
        export.save_model(load_swapped(source, attention_type=name).model, tokenizer, record, tmp_path / name)
    opened = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "actual")
    torch.testing.assert_close(compute_logits(opened), compute_logits(build_stock("modernbert")), **CLOSE)


@pytest.mark.parametrize(
    ("model_type", "key", "stored"),
    [("llama", "rope_theta", 500.0), ("modernbert", "rope_theta", 160000.0), ("bert", "head_dim", None)],
)
def test_size_that_loaded_weights_cannot_take_is_refused(stock_directories, model_type, key, stored):
    with pytest.raises(UserError, match=f"{key}=4.*, but the weights in .* have {key}={stored};"):
        SavedModel.find(str(stock_directories / model_type)).build_settings({key: 4})


def test_pad_token_id_of_loaded_llama_need_not_be_that_of_its_tokenizer():
    assert normalize_config("name", {"model_type": "llama", "pad_token_id": 7})["pad_token_id"] is None


def test_model_type_keeps_positions_that_earlier_override_set():
    config, arm = Config.open("code"), {"model_type": "llama"}
    assert config.build_settings(arm).position_embedding_type == "rotary"
    assert config.build_settings({"position_embedding_type": "alibi"}, arm).position_embedding_type == "alibi"


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_text_continues_past_max_position_embeddings_without_absolute_positions(stock_directories, model_type):
    changes = {"position_embedding_type": "relative", "max_position_embeddings": 8, "task": "lm"}
    tokenizer = load_tokenizer(stock_directories / model_type)
    config = models.build_config(TINY.apply_overrides(model_type=model_type, **changes), tokenizer, is_decoder=True)
    model = models.build_model(DabertLMHeadModel, config, 0).eval()
    model.get_output_embeddings().bias.data[tokenizer.convert_tokens_to_ids("x")] = 100
    assert generate_continuation(model, tokenizer, "the", 16, 12) == 12 * "x"


class Sharp(Attention):
    def scores(self, q, k):
        self.add_loss(torch.ones(()))
        return 3 * super().scores(q, k)


@pytest.mark.parametrize("model_type", STOCK)
def test_swap_attention_changes_hugging_face_model_in_place(model_type):
    expected = compute_logits(build_stock(model_type))
    for attention in ("actual", ["custom", "kv_shift+gated"]):
        swapped = main.swap_attention(build_stock(model_type), attention)
        torch.testing.assert_close(compute_logits(swapped), expected, **CLOSE)
    model = main.swap_attention(build_stock(model_type), Sharp)
    assert not torch.allclose(compute_logits(model), expected, atol=0.01)
    ids = torch.arange(10, 20)[None]
    outputs = model.train()(input_ids=ids, labels=ids)
    assert outputs.loss.item() == pytest.approx(model.eval()(input_ids=ids, labels=ids).loss.item() + 3, abs=1)


def test_swapped_llama_generates_stock_text_with_left_padding():
    ids = torch.tensor([[0, 0, 11, 12], [20, 21, 22, 23]])
    options = {"attention_mask": (ids > 0).long(), "max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    swapped = main.swap_attention(build_stock("llama"), "kv_shift")
    options["use_cache"] = True  # as evaluation harnesses ask
    assert torch.equal(swapped.generate(ids, **options), build_stock("llama").generate(ids, **options))


@pytest.mark.parametrize("name", ["latent", f"{ROOT}/examples/hedgehog.py:Hedgehog"])
def test_swapped_model_runs_in_bfloat16(name):
    model = main.swap_attention(build_stock("llama"), name)
    expected = compute_logits(model)
    assert (compute_logits(model.bfloat16()) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(
    ("model_type", "attention", "settings", "message"),
    [
        ("llama", "actual", {"position_embedding_type": "rotery"}, "position_embedding_type='rotery'"),
        ("llama", "actual", {"position_embedding_type": "absolute"}, "no table for position_embedding_type=absolute"),
        ("llama", "actual", {"num_encoding_heads": 5}, "more than num_attention_heads=4"),
        ("llama", "latent", {"attention_args": {"shar": 1}}, "attention_args.shar"),
        ("bert", "actual", {"disable_bias": True}, "and not disable_bias"),
        ("bert", ["actual", "forgetting"], {}, "Forgetting is causal only"),
    ],
)
def test_invalid_swap_is_refused_before_model_changes(model_type, attention, settings, message):
    model = build_stock(model_type)
    with pytest.raises(UserError, match=message):
        main.swap_attention(model, attention, **settings)
    main.swap_attention(model, "actual")


def test_unsupported_architecture_gets_one_sentence():
    model = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=8))
    with pytest.raises(UserError, match="^swap_attention takes a model of type bert, .*, and not GPT2Model$"):
        main.swap_attention(model, "actual")


@pytest.mark.parametrize("name", ["actual", "grouped_query"])
@pytest.mark.parametrize("model_type", NEW_BACKBONES)
def test_trained_model_opens_with_auto_classes_and_tests_alike(tiny, model_type, name):
    settings = select_backbone(tiny, model_type).apply_overrides(attention_type=name, optimizer="muon")
    result, directory = main.run(settings), f"{settings.run_dir}/model"
    auto_class = transformers.AutoModelForCausalLM if model_type == "llama" else transformers.AutoModelForMaskedLM
    opened, report = auto_class.from_pretrained(directory, trust_remote_code=name != "actual", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert type(opened).__name__.startswith("Dabert") == (name != "actual")
    torch.testing.assert_close(compute_logits(opened), compute_logits(open_for_inference(directory, {})[0]), **CLOSE)
    assert main.test(settings.run_dir, precision="fp32").test_loss == pytest.approx(result.test_loss, abs=1e-6)


@pytest.mark.parametrize("model_type", ["roberta", "modernbert"])
def test_classifier_fine_tunes_and_is_saved_as_stock(stock_directories, sentences, tmp_path, model_type):
    table = tmp_path / "animals.tsv"
    table.write_text("text\tlabel\n" + "".join(f"{text}\t{text.split()[1]}\n" for text in sentences))
    weights = {"load_weights_path": str(stock_directories / model_type), "learning_rate": 0.01, "validate_every": 40}
    result = main.train(task="classify", dataset=str(table), epochs=40, run_dir=str(tmp_path / "run"), **weights)
    assert result["test_accuracy"] > 0.9
    opened = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model")
    ours, examples = open_for_inference(str(tmp_path / "run"), {})[0], make_examples()
    first_tokens = examples._replace(weights=np.eye(1, 19, dtype="f").repeat(3, 0), labels=0 * examples.labels)
    expected = opened(torch.from_numpy(examples.ids), attention_mask=torch.from_numpy(examples.mask)).logits
    torch.testing.assert_close(FastPath(ours)(to_batch(first_tokens)).logits[:3], expected, **CLOSE)


@pytest.mark.parametrize(
    "name", ["value_residual", *(pytest.param(name, marks=pytest.mark.slow, id=f"all-{name}") for name in CATALOGUE)]
)
@pytest.mark.parametrize("model_type", NEW_BACKBONES)
def test_catalogue_passes_check(model_type, name):
    assert checks.run_checks(select_backbone(TINY, model_type).apply_overrides(attention_type=name)) == {}


def test_lists_repeat_over_layers(tiny):
    lists = {
        "attention_type": ["gated", "actual"],
        "context_size": [2, 2, None],
        "position_embedding_type": ["rotary", "none"],
    }
    setup = Setup.create(tiny.apply_overrides(num_hidden_layers=5, **lists))
    model = setup.build_model()[0].eval()
    layers = [
        (type(each.variant).__name__, each.config.context_size, each.positions) for each in model.get_attentions()
    ]
    gated, actual = ("Gated", 2, "rotary"), ("DotProduct", 2, "none")
    assert layers == [gated, actual, ("Gated", None, "rotary"), actual, gated]
    expected = compute_logits(model)
    torch.testing.assert_close(FastPath(model)(to_batch(make_examples())).logits[: len(expected)], expected, **CLOSE)


def test_catalogue_attentions_combine_by_name(tiny):
    (combined,) = variants.load_variant_classes(tiny.apply_overrides(attention_type="qk_norm+gated"))
    assert (combined.make_qkv.__qualname__, combined.mix.__qualname__) == ("QKNorm.make_qkv", "Gated.mix")
    result = main.train(config=write_config(tiny), attention_type="qk_norm+gated")
    assert result.steps == 6 and main.train(config=write_config(tiny), resume=True) == result
    saved = SavedModel.find(tiny.run_dir)  # it needs no trust_code, and another combination is a swap
    assert saved.has_attention_of(saved.build_settings({}))
    assert not saved.has_attention_of(saved.build_settings({"attention_type": "kv_shift+gated"}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_type": "qk_norm+kv_shift"}, "both override `make_qkv`"),
        ({"attention_type": "sink+stick_breaking"}, "the `mix` of stick_breaking does not call `softmax`"),
        ({"attention_type": "gated+actual"}, "'actual' is not in the catalogue"),
        ({"model_type": "llama", "position_embedding_type": "rotary"}, "no ForMaskedLM head, .* use task=lm"),
        ({"model_type": "modernbert"}, "no table for position_embedding_type=absolute"),
        ({"model_type": "modernbert", "position_embedding_type": ["absolute"]}, "no table for"),
        ({"model_type": "roberta", "max_sentence_len": 64}, "more than this model's 63 positions"),
        ({"head_dim": 4}, "head_dim needs model_type=llama"),
    ],
)
def test_impossible_combination_is_refused(tiny, changes, message):
    with pytest.raises(UserError, match=message):
        main.run(tiny.apply_overrides(**changes))


def test_attention_transfer_recovers_swap_and_changes_only_new_weights(tiny, tmp_path, capsys, monkeypatch):
    recipe = {"position_embedding_type": "rotary", "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    first = tiny.apply_overrides(**recipe, task="lm", epochs=150, validate_every=150, learning_rate=0.02)
    original = main.run(first).test_loss
    swap = {
        "attention_type": "synthesizer",
        "load_weights_path": first.run_dir,
        "load_model_weights": True,
        "epochs": 0,
    }
    swapped, recovered = (
        main.run(first.apply_overrides(**swap, transfer_steps=steps, run_dir=str(tmp_path / str(steps)))).test_loss
        for steps in (0, 60)
    )
    assert recovered - original < 0.6 * (swapped - original) and "which recovers" in capsys.readouterr().out
    before, after = (open_for_inference(str(tmp_path / name), {})[0].state_dict() for name in ("0", "60"))
    assert {name.rpartition(".")[2] for name in before if not torch.equal(before[name], after[name])} == {
        "to_positions"
    }

    monkeypatch.setattr("harness.train.attention_transfer.NEW_WEIGHTS_RATE", -0.1)  # gradient ascent
    diverging = first.apply_overrides(**swap, transfer_steps=2, run_dir=str(tmp_path / "diverging"))
    assert main.run(diverging).test_loss == swapped and "undone" in capsys.readouterr().out


def test_override_that_llama_would_ignore_is_refused():
    with pytest.raises(UserError, match="hidden_dropout_prob=0.3 has no effect with model_type=llama"):
        Config.open("default").build_settings({"model_type": "llama", "task": "lm", "hidden_dropout_prob": 0.3})


@pytest.mark.parametrize(("model_type", "task"), [("llama", "lm"), ("modernbert", "mlm"), ("roberta", "mlm")])
def test_backbone_can_be_chosen_by_editing_shipped_dict(model_type, task):
    shipped, edits = Config.open(), {"model_type": model_type, "task": task}
    edited = Config(shipped.path, shipped.values | edits)
    assert edited.build_settings().model_dump() == shipped.build_settings(edits).model_dump()


def test_teacher_of_attention_transfer_keeps_units_of_loaded_regression_head(tiny, sentences, tmp_path):
    table = tmp_path / "lengths.tsv"
    table.write_text("text\tscore\n" + "".join(f"{text}\t{10.5 * len(text)}\n" for text in sentences))
    first = tiny.apply_overrides(task="classify", dataset=str(table), epochs=0)
    expected = main.run(first).test_loss
    setup = Setup.create(first.apply_overrides(load_weights_path=first.run_dir, load_model_weights=True))
    assert evaluate(setup.load_teacher(), setup.task, "test", make_cpu_machine()).loss == pytest.approx(expected)
