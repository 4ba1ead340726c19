"""The catalogue against their papers' formulas, and the parts of the variant interface that they rest on."""

import math
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F

import main
from harness.check import checks, fixtures
from harness.config.catalogue import CATALOGUE, PUBLISHED
from harness.judge.agreement import get_published_effect
from harness.train import timer
from harness.train.fast_path import FastPath
from ops import sdpa
from tests.helpers import EXAMPLES, NO_DROPOUT, ROOT, SIGMOID, TINY

B, T, H, D = 2, 6, 4, 4


def build_model(name, causal=False, **overrides):
    settings = TINY.apply_overrides(
        attention_type=EXAMPLES.get(name, name), num_attention_heads=H, initializer_range=0.3
    )
    return fixtures.build_perturbed_model(settings.apply_overrides(**NO_DROPOUT | overrides), causal)


def project_qkv(layer, hidden):
    return [
        (p(hidden) if p else hidden).view(B, T, -1, D).transpose(1, 2) for p in (layer.query, layer.key, layer.value)
    ]


def merge_heads(heads):
    return heads.transpose(1, 2).flatten(2)


@pytest.fixture
def hidden():
    return torch.randn(B, T, H * D)


@pytest.mark.parametrize("name", [*CATALOGUE, f"{ROOT}/examples/entropy_penalty.py:EntropyPenalty"])
def test_variant_passes_check(name):
    assert not checks.run_checks(TINY.apply_overrides(attention_type=name))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["kv_shift", "talking_heads", "multi_token", "gated", "exclusive"])
def test_variant_is_initialised_as_dot_product(name, causal):
    ids, settings = (
        fixtures.make_sequences(9, 4),
        TINY.apply_overrides(position_embedding_type="relative", initializer_range=0.3),
    )
    own, baseline = (
        fixtures.build_initial_model(each, causal) for each in (settings.apply_overrides(attention_type=name), settings)
    )
    torch.testing.assert_close(fixtures.compute_logits(own, ids), fixtures.compute_logits(baseline, ids))


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("name", ["AcrossHeads", "Neighbours", "WithOffset", "Shares"])
def test_small_dnn_and_its_control_pass_check_and_are_initialised_as_dot_product(name, linear):
    ids, settings = (
        fixtures.make_sequences(9, 4),
        TINY.apply_overrides(position_embedding_type="relative", initializer_range=0.3),
    )
    dnn = settings.apply_overrides(
        attention_type=f"{ROOT}/examples/small_dnns.py:{name}", attention_args={"linear": linear}
    )
    torch.testing.assert_close(
        *(fixtures.compute_logits(fixtures.build_initial_model(each, True), ids) for each in (dnn, settings))
    )
    assert not checks.run_checks(dnn)


@pytest.mark.parametrize("directory", ["variants", "examples"])
def test_catalogue_file_is_found_under_both_directories(directory, monkeypatch):
    monkeypatch.chdir(ROOT)
    settings = TINY.apply_overrides(attention_type=f"{directory}/kv_shift.py:KVShift")
    assert settings.attention_type == f"{ROOT}/variants/kv_shift.py:KVShift" == CATALOGUE["kv_shift"]


def test_users_own_examples_directory_is_not_redirected(tmp_path):
    name = f"{tmp_path}/examples/kv_shift.py:KVShift"
    assert TINY.apply_overrides(attention_type=name).attention_type == name


def test_published_effect_comes_from_comparable_sources_only():
    assert [entry["expected"] for entry in PUBLISHED.values()] == list(range(1, len(CATALOGUE) + 1))
    for source in (source for entry in PUBLISHED.values() for source in entry["sources"] if source["effects"]):
        assert {"reference", "figures", "baseline", "positions", "unit", "data"} <= source.keys()
        assert "excluded" in source or (source["unit"] == "token" and source["baseline"].startswith("softmax"))
    assert get_published_effect("qk_norm") == pytest.approx((-0.023 + 0.011) / 2)
    assert [get_published_effect(name) for name in ("gated_deltanet", "canon", "actual")] == [None] * 3


def test_catalogue_model_needs_no_trust_code(tiny):
    result = main.run(tiny.apply_overrides(attention_type="kv_shift"))
    assert main.test(tiny.run_dir, precision="fp32").test_loss == result.test_loss


def assert_matches_naive_loop(compute_output, hidden, name, causal=False, **overrides):
    """`compute_output(variant, i, q, k, v, x)` gives query i's outputs (H, D) in one sequence."""
    layer = build_model(name, causal, **overrides).get_attentions()[0]
    heads = project_qkv(layer, hidden)
    outputs = [
        [compute_output(layer.variant, i, *(each[b] for each in heads), hidden[b]) for i in range(T)] for b in range(B)
    ]
    expected = torch.stack([torch.stack(sequence) for sequence in outputs]).flatten(2)
    torch.testing.assert_close(layer(hidden)[0], expected, atol=1e-4, rtol=1e-4)


def compute_scores(q, k, i):
    return (q[:, i, None] * k).sum(-1) / D**0.5  # (H, T)


def pool_values(weights, v):
    return (weights[..., None] * v).sum(1)


def test_kv_shift(hidden):
    def compute_output(variant, i, q, k, v, x):
        k, v = (
            torch.stack(
                [
                    variant.own[n, :, 0] * each[:, t] + variant.previous[n, :, 0] * each[:, t - 1] * (t > 0)
                    for t in range(T)
                ],
                1,
            )
            for n, each in enumerate((k, v))
        )
        return pool_values(compute_scores(q, k, i).softmax(-1), v)

    assert_matches_naive_loop(compute_output, hidden, "kv_shift")


def test_talking_heads(hidden):
    assert_matches_naive_loop(
        lambda variant, i, q, k, v, x: pool_values(
            variant.after @ (variant.before @ compute_scores(q, k, i)).softmax(-1), v
        ),
        hidden,
        "talking_heads",
    )


def test_multi_token(hidden):
    def compute_output(variant, i, q, k, v, x):
        def score(j):
            pairs = [(back, side) for back in range(3) for side in range(-2, 3) if 0 <= j + side <= i - back]
            return sum(
                variant.kernel[:, 0, 2 - back, 2 + side] * compute_scores(q, k, i - back)[:, j + side]
                for back, side in pairs
            )

        return pool_values(
            variant.head_mixture @ torch.stack(list(map(score, range(i + 1))), 1).softmax(-1), v[:, : i + 1]
        )

    assert_matches_naive_loop(compute_output, hidden, "multi_token", causal=True)


def test_exclusive(hidden):
    def compute_output(variant, i, q, k, v, x):
        y, own_value = pool_values(compute_scores(q, k, i).softmax(-1), v), v[:, i]
        return (
            y
            - variant.strength[:, 0].tanh()
            * (y * own_value).sum(-1, keepdim=True)
            / own_value.square().sum(-1, keepdim=True)
            * own_value
        )

    assert_matches_naive_loop(compute_output, hidden, "exclusive")


def test_qk_norm(hidden):
    def compute_output(variant, i, q, k, v, x):
        q, k = (
            F.normalize(each, dim=-1) * D**0.5 * norm.weight
            for each, norm in [(q, variant.query_norm), (k, variant.key_norm)]
        )
        return pool_values(compute_scores(q, k, i).softmax(-1), v)

    assert_matches_naive_loop(compute_output, hidden, "qk_norm")


def test_sink(hidden):
    def compute_output(variant, i, q, k, v, x):
        exp_scores = compute_scores(q, k, i).exp()
        return pool_values(exp_scores / (variant.sink[:, 0].exp() + exp_scores.sum(-1, keepdim=True)), v)

    assert_matches_naive_loop(compute_output, hidden, "sink")


def test_sigmoid(hidden):
    assert_matches_naive_loop(
        lambda variant, i, q, k, v, x: pool_values((compute_scores(q, k, i) - math.log(T)).sigmoid(), v),
        hidden,
        "sigmoid",
    )


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_latent(hidden, positions):
    def rotate_pair(pair, position):  # with D = 4 there is one rotary pair, and its frequency is 1
        cos, sin = math.cos(position), math.sin(position)
        return pair @ torch.tensor([[cos, sin], [-sin, cos]])

    def compute_output(variant, i, q, k, v, x):
        latent = F.normalize(x @ variant.down.weight.T, dim=-1) * (H * D / 2) ** 0.5 * variant.norm.weight
        k, v = ((latent @ up.weight.T).view(T, H, D).transpose(0, 1) for up in (variant.to_key, variant.to_value))
        rotary_query = rotate_pair(variant.rotary_query(x[i]).view(H, 2), i)
        rotary_scores = torch.stack([rotary_query @ rotate_pair(variant.rotary_key(x[j]), j) for j in range(T)], 1)
        return pool_values((((q[:, i, None] * k).sum(-1) + rotary_scores) / (D + 2) ** 0.5).softmax(-1), v)

    assert_matches_naive_loop(compute_output, hidden, "latent", position_embedding_type=positions)


def test_synthesizer(hidden):
    def compute_output(variant, i, q, k, v, x):
        return pool_values(
            torch.stack([q[h, i].relu() @ variant.to_positions[h, :, :T] for h in range(H)]).softmax(-1), v
        )

    assert_matches_naive_loop(compute_output, hidden, "synthesizer")


def test_forgetting(hidden):
    def compute_output(variant, i, q, k, v, x):
        gates = variant.gate(x).sigmoid()
        exp_scores = torch.stack(
            [compute_scores(q, k, i)[:, j].exp() * gates[j + 1 : i + 1].prod(0) for j in range(i + 1)], 1
        )
        return pool_values(exp_scores / exp_scores.sum(-1, keepdim=True), v[:, : i + 1])

    assert_matches_naive_loop(compute_output, hidden, "forgetting")


def test_stick_breaking(hidden):
    def compute_output(variant, i, q, k, v, x):
        remainder, total = torch.ones(H, 1), 0
        for j in reversed(range(i)):
            weight = remainder * compute_scores(q, k, i)[:, j, None].sigmoid()
            remainder, total = remainder - weight, total + weight * v[:, j]
        output = (total + remainder * variant.remainder_value[:, 0]).view(1, H * D)
        return F.group_norm(output, H, variant.norm_weight.flatten(), variant.norm_bias.flatten()).view(H, D)

    assert_matches_naive_loop(compute_output, hidden, "stick_breaking")


def test_gated_deltanet(hidden):
    def compute_output(variant, i, q, k, v, x):
        memory = torch.zeros(H, 2 * D, D)
        channels = torch.cat([q, k, v, variant.extra_value(x).view(T, H, D).transpose(0, 1)], -1)
        for t in range(i + 1):
            convolved = sum(variant.taps[lag, :, 0] * channels[:, t - lag] for lag in range(min(4, t + 1)))
            query, key, value = F.silu(convolved)[..., None].split([D, D, 2 * D], 1)
            key, (step, b, gate) = F.normalize(key, dim=1), variant.gates(x[t]).split([H, H, 2 * H * D])
            memory = memory * (-variant.log_rate.exp() * F.softplus(step + variant.step_bias)).exp()[:, None, None]
            memory = memory + b.sigmoid()[:, None, None] * (value - memory @ key) @ key.mT
        output = variant.norm((memory @ F.normalize(query, dim=1))[..., 0] / D**0.5)
        return variant.to_heads(output.flatten() * F.silu(gate)).view(H, D)

    assert_matches_naive_loop(compute_output, hidden, "gated_deltanet")


def test_canon(hidden):
    def compute_output(variant, i, q, k, v, x):
        def convolve(inputs, taps, t):
            return inputs[:, t] + sum(taps[lag, :, 0] * inputs[:, t - lag] for lag in range(min(4, t + 1)))

        q, k, v = (
            torch.stack([convolve(inputs, taps, t) for t in range(T)], 1)
            for inputs, taps in zip((q, k, v), variant.taps, strict=True)
        )
        return pool_values(compute_scores(q, k, i).softmax(-1), v)

    assert_matches_naive_loop(compute_output, hidden, "canon")


@pytest.mark.parametrize("causal", [False, True])
def test_scalable_softmax(hidden, causal):
    def compute_output(variant, i, q, k, v, x):
        n = i + 1 if causal else T
        powers = n ** (variant.scale[:, 0] * compute_scores(q, k, i)[:, :n])
        return pool_values(powers / powers.sum(-1, keepdim=True), v[:, :n])

    assert_matches_naive_loop(compute_output, hidden, "scalable_softmax", causal)


@pytest.mark.parametrize("position_count", [3, 64])
def test_cope(hidden, position_count):
    def compute_output(variant, i, q, k, v, x):
        scores, embeddings = compute_scores(q, k, i), variant.embeddings[0].T

        def compute_logit(h, j):
            position = min(scores[h, j : i + 1].sigmoid().sum().item(), position_count - 1)
            fraction = position - math.floor(position)
            embedding = fraction * embeddings[math.ceil(position)] + (1 - fraction) * embeddings[math.floor(position)]
            return scores[h, j] + q[h, i] @ embedding

        logits = torch.tensor([[compute_logit(h, j).item() for j in range(i + 1)] for h in range(H)])
        return pool_values(logits.softmax(-1), v[:, : i + 1])

    assert_matches_naive_loop(compute_output, hidden, "cope", attention_args={"position_count": position_count})


@pytest.mark.parametrize("sharing_factor", [2, 3])
def test_cross_layer(sharing_factor):
    model, recorded = (
        build_model("cross_layer", num_hidden_layers=4, attention_args={"sharing_factor": sharing_factor}),
        [],
    )
    for layer in model.get_attentions():
        layer.register_forward_hook(lambda layer, inputs, outputs: recorded.append((layer, inputs[0], outputs[0])))
    model(torch.randint(1, 60, (B, T)))
    assert len(recorded) == 4
    for index, (layer, inputs, output) in enumerate(recorded):
        q, own_k, own_v = project_qkv(layer, inputs)
        if index % sharing_factor == 0:
            k, v = own_k, own_v
        else:
            assert layer.key is None and layer.value is None
        torch.testing.assert_close(output, merge_heads(F.scaled_dot_product_attention(q, k, v)))


def test_cross_layer_without_source_layer_is_refused():
    settings = TINY.apply_overrides(attention_type=["actual", "cross_layer"])
    with pytest.raises(ValueError, match="layer 1 shares the keys of layer 0"):
        fixtures.build_initial_model(settings)(torch.ones(B, T, dtype=torch.long))


@pytest.mark.parametrize("causal", [False, True])
def test_local_global(hidden, causal):
    def compute_output(variant, i, q, k, v, x):
        visible = [j for j in range(i + 1 if causal else T) if abs(i - j) <= 2]
        return pool_values(compute_scores(q, k, i)[:, visible].softmax(-1), v[:, visible])

    assert_matches_naive_loop(compute_output, hidden, "local_global", causal, attention_args={"window": 2})


@pytest.mark.parametrize("lengths", [(12, 12), (12, 3)])
@pytest.mark.parametrize("positions", ["rotary", "relative"])
@pytest.mark.parametrize("causal", [False, True])
def test_narrower_mask_under_fused_sdpa_equals_context_size(causal, positions, lengths):
    settings = TINY.apply_overrides(position_embedding_type=positions, num_hidden_layers=3, initializer_range=0.3)
    hybrid = settings.apply_overrides(attention_type="local_global", attention_args={"window": 2, "period": 3})
    batch, fused_op = fixtures.make_batch(fixtures.make_sequences(*lengths)), Mock(wraps=sdpa.attend)
    expected = FastPath(
        fixtures.build_initial_model(settings.apply_overrides(context_size=[2, 2, None]), causal).eval()
    )
    actual = FastPath(fixtures.build_initial_model(hybrid, causal).eval(), fused_ops={"sdpa": fused_op})
    is_label = batch.weights > 0
    torch.testing.assert_close(actual(batch).logits[is_label], expected(batch).logits[is_label], atol=1e-4, rtol=1e-4)
    assert fused_op.call_count == 3


def test_differential(hidden):
    layer = build_model("Differential").get_attentions()[1]
    (q, k, v), (q1, k1, q2, k2) = project_qkv(layer, hidden), layer.variant.vectors
    start = 0.8 - 0.6 * math.exp(-0.3 * (2 - 1))  # the paper counts layers from 1
    strength = (q1 @ k1).exp() - (q2 @ k2).exp() + start
    first, second = (F.scaled_dot_product_attention(q[..., half], k[..., half], v) for half in (slice(2), slice(2, 4)))
    heads = first - strength * second
    expected = heads / (heads.square().mean(-1, keepdim=True) + 1e-5).sqrt() * (1 - start)
    torch.testing.assert_close(layer(hidden)[0], merge_heads(expected))


def test_value_residual():
    model, recorded = build_model("ValueResidual", num_hidden_layers=3), []
    for layer in model.get_attentions():
        layer.register_forward_hook(
            lambda layer, inputs, outputs: recorded.append((project_qkv(layer, inputs[0]), outputs[0]))
        )
    for _ in range(2):  # nothing of one pass reaches the next
        recorded.clear()
        model(torch.randint(1, 60, (B, T)))
        for layer, ((q, k, v), output) in zip(model.get_attentions(), recorded, strict=True):
            share = layer.variant.share or 0
            mixed = (1 - share) * v + share * recorded[0][0][2]
            torch.testing.assert_close(output, merge_heads(F.scaled_dot_product_attention(q, k, mixed)))


def test_value_residual_starts_at_a_half():
    model = fixtures.build_initial_model(TINY.apply_overrides(attention_type="value_residual"))
    assert model.get_attentions()[1].variant.share == 0.5


def test_grouped_query(hidden):
    model = build_model("GroupedQuery")
    layer = model.get_attentions()[0]
    torch.testing.assert_close(
        layer(hidden)[0], merge_heads(F.scaled_dot_product_attention(*project_qkv(layer, hidden), enable_gqa=True))
    )
    assert build_model("actual").num_parameters() - model.num_parameters() == 2 * 2 * 8 * (16 + 1)


def test_gated(hidden):
    layer = build_model("Gated").get_attentions()[0]
    baseline = merge_heads(F.scaled_dot_product_attention(*project_qkv(layer, hidden)))
    torch.testing.assert_close(layer(hidden)[0], baseline * 2 * torch.sigmoid(hidden @ layer.variant.gate.weight.T))


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("causal", [False, True])
def test_linear(hidden, causal, window):
    layer = build_model("Linear", causal, context_size=window).get_attentions()[0]
    q, k, v = project_qkv(layer, hidden)
    expected = torch.zeros_like(v)
    for i in range(T):
        visible = [j for j in range(i + 1 if causal else T) if abs(i - j) <= (window or T)]
        weights = ((F.elu(q[:, :, [i]]) + 1) * (F.elu(k[:, :, visible]) + 1)).sum(-1, keepdim=True)
        expected[:, :, i] = (weights * v[:, :, visible]).sum(2) / weights.sum(2)
    torch.testing.assert_close(layer(hidden)[0], merge_heads(expected))


@pytest.mark.parametrize("causal", [False, True])
def test_linear_attentions_memory_grows_linearly(causal):
    fast = FastPath(build_model("Linear", causal, position_embedding_type="rotary"))
    batches = [fixtures.make_batch(fixtures.make_sequences(length - 3)) for length in (1024, 8192)]
    short, long = (timer.measure_peak_bytes(lambda batch=batch: fast(batch).loss.backward()) for batch in batches)
    assert 7 < long / short < 8.5


SHARED_STATE_SOURCE = """
from attention import Attention

class Running(Attention):
    def mix(self, q, k, v, hidden, bias, mask):
        self.shared["sum"] = v = v + self.shared.get("sum", 0) * self.layer
        return super().mix(q, k, v, hidden, bias, mask)
"""


def test_shared_state_gives_same_gradients_under_gradient_checkpointing(tmp_path):
    (tmp_path / "sharing.py").write_text(SHARED_STATE_SOURCE)
    model = build_model(f"{tmp_path}/sharing.py:Running", num_hidden_layers=3).train()
    batch = fixtures.make_batch(fixtures.make_sequences(8, 8))

    def compute_stock_loss():
        return model(batch.input_ids, labels=batch.input_ids).loss

    expected = torch.autograd.grad(compute_stock_loss(), list(model.parameters()))
    model.activation_checkpointing_enable()
    for loss in (compute_stock_loss(), FastPath(model, gradient_checkpointing=True)(batch).loss):
        torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), expected)


def test_arguments_go_only_to_variants_that_take_them(tiny):
    settings = tiny.apply_overrides(
        attention_type=[SIGMOID, EXAMPLES["GroupedQuery"]], attention_args={"shift": 2, "group_size": 1}
    )
    first, second = fixtures.build_perturbed_model(settings).get_attentions()
    assert (first.variant.shift, second.variant.groups) == (2, 2)
    assert (
        main.run(settings.apply_overrides(attention_type=[SIGMOID, "custom"], attention_args={"shift": 2})).steps == 6
    )
