"""Hugging Face's BERT with its attention swapped: the swap, the initialisation, the parameter groups, the heads.

The models answer to Hugging Face's usual `model(input_ids, attention_mask)`. Training runs the same layers through
`harness/train/fast_path.py`, which leaves out the work on padding and on positions that are not scored.
`Backbone` says where things are in BERT, and backbones/ says the same of other architectures.
"""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import BertConfig, PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.models.bert import modeling_bert as bert
from transformers.utils import ModelOutput

from attention import (
    ADDED_LOSS,
    VARIANTS,
    Attention,
    DotProduct,
    Mixture,
    alibi,
    disentangled,
    relative,
    rotary,
    rotate,
)
from ops.dispatch import find_fused_op
from ops.dropout import Dropout
from ops.masks import MaskHints
from ops.projections import run_joined_projections, scatter_tokens

PROJECTIONS = ("query", "key", "value")
PER_LAYER_KEYS = ("attention_type", "context_size", "position_embedding_type")


class SwapConfig(PreTrainedConfig):
    """The settings of the swap, in any backbone. docs/settings.md explains each."""

    is_decoder: bool = False
    attention_probs_dropout_prob: float | int = 0.1
    rope_theta: float | int | None = None
    attention_type: str | list[str] = "actual"
    attention_args: dict[str, object] | None = None
    num_encoding_heads: int | None = None
    context_size: int | list[int | None] | None = None
    position_embedding_type: str | list[str] = "absolute"
    relative_span: int = 32
    disable_bias: bool = False
    DNN_layers: int = 2
    DNN_layer_sizes: list[int] | None = None
    layer_factor: float | int = 2
    DNN_start: str = "dot_product"
    DNN_rate_factor: float | int = 0.05
    DNN_start_scale: float | int = 2
    DNN_message_scale: float | int = 0.1
    variants_as_in_0_2: bool = False
    saved_buffers: dict[str, list[int]] | None = None  # shapes of the non-persistent buffers in the weights file
    value_start_range: float | int | None = None
    position_start: str = "random"
    head_start: str = "random"
    training_progress: float | int = 1.0
    label_mean: float | int = 0.0  # a regression head predicts (label - label_mean) / label_std
    label_std: float | int = 1.0

    def list_by_layer(self, key: str) -> list[Any]:
        """One value for each layer. A shorter list repeats."""
        values = getattr(self, key) if isinstance(getattr(self, key), list) else [getattr(self, key)]
        return [values[layer % len(values)] for layer in range(self.num_hidden_layers)]

    def get_attention_types(self) -> list[str]:
        return self.list_by_layer("attention_type")

    def select_layer(self, layer: int, window: int | None = None) -> Any:
        """What one layer's variant is given. `window` is a limit on `context_size` that the backbone sets."""
        config = copy.copy(self)
        config.layer = layer
        for key in PER_LAYER_KEYS:
            setattr(config, key, self.list_by_layer(key)[layer])
        config.context_size = min((size for size in (config.context_size, window) if size is not None), default=None)
        return config


class DabertConfig(BertConfig, SwapConfig):
    model_type = "dabert"


class Batch(NamedTuple):
    """Sequences as the fast path takes them. `data.to_batch` computes the indices on the host."""

    input_ids: Tensor  # (B, T)
    token_type_ids: Tensor  # (B, T)
    attention_mask: Tensor  # (B, T), False for padding
    token_indices: Tensor | None  # (N,) flat indices of the tokens to compute; None for all of them
    label_indices: Tensor  # (M,) which of those N tokens the head reads
    labels: Tensor  # (M,)
    weights: Tensor  # (M,) each label's weight in the loss of the whole step
    has_padding: bool = True

    def get_label_positions(self) -> Tensor:
        """The index of each label in the flattened sequences."""
        return self.label_indices if self.token_indices is None else self.token_indices[self.label_indices]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch._make(function(x) if isinstance(x, Tensor) else x for x in self)

    def to(self, device: torch.device | str) -> "Batch":
        return self.map(lambda x: x.to(device, non_blocking=torch.device(device).type == "cuda"))


# The swap.

FusedOps = dict[str, Callable[..., Tensor]]  # by name; harness/train/kernels.py selects them


class AttentionMetadata(NamedTuple):
    """What the layers of one forward pass have in common."""

    padding: Tensor | None  # (B, 1, 1, T), False for padding; None if there is none
    visible: Tensor | None  # see `build_attention_mask`; None if no variant takes such a mask
    shared: dict[str, Tensor]  # what variants stored for later layers
    lengths: Tensor | None = None  # (B,) tokens in each sequence, if the outputs at padding are unused
    rotation: tuple[Tensor, Tensor] | None = None  # cos and sin, (B or 1, T, d), if the backbone makes them
    fused_ops: FusedOps = {}  # with none, every variant runs its own methods and returns its weights


def get_offsets(T: int, device: torch.device) -> Tensor:
    """(T, T): how far key j lies after query i."""
    position = torch.arange(T, device=device)
    return position - position[:, None]


def build_attention_mask(config: Any, padding: Tensor | None, T: int, device: torch.device) -> Tensor:
    """True where a query may see a key: (B, 1, T, T), or (T, T) if there is no padding. `config` is one layer's."""
    ahead = get_offsets(T, device)
    mask = torch.ones((), dtype=torch.bool, device=device).expand(T, T)
    if padding is None and not config.is_decoder and config.context_size is None:
        return mask
    if padding is not None:
        mask = mask & padding
    if config.is_decoder:
        mask = mask & (ahead <= 0)
    if config.context_size is not None:
        mask = mask & (ahead.abs() <= config.context_size)
    # A softmax over nothing is NaN, so padding that is left with no key sees itself.
    sees_nothing = ~mask.any(-1, keepdim=True)
    return mask | ((ahead == 0) & sees_nothing)


class SelfAttention(nn.Module):
    """Everything around a variant: projections, heads, positions and masks."""

    projection_names = PROJECTIONS  # the backbone's own, so that its checkpoints load
    _is_hf_initialized = True  # the backbone's `_init_weights` would look for the stock module's attributes

    def __init__(self, config: Any, stock: nn.Module) -> None:
        """`config` is one layer's, and `stock` is the module that this one replaces."""
        nn.Module.__init__(self)
        self.config = config
        self.adopt_modules(stock)
        self.variant = self.build_variant()
        other_heads = config.num_attention_heads - self.variant.heads
        self.other_heads = DotProduct(self.config, other_heads) if other_heads else None
        self.replaced_shapes: dict[str, torch.Size] = {}  # of the backbone's projections that the variant replaced
        for name, attribute in zip(PROJECTIONS, self.projection_names, strict=True):
            self.replace_projection(name, attribute)
        self.fused_op_names = [find_fused_op(variant, Attention) for variant in self.get_variants()]

        takes_positions = any(not variant.own_positions for variant in self.get_variants())
        self.positions = config.position_embedding_type if takes_positions else "none"
        if self.positions == "disentangled" and None in self.get_projections()[:2]:
            self.positions = "none"
        if self.positions == "relative":
            self.offset_bias = nn.Parameter(build_offset_bias(config))
        elif self.positions == "disentangled":
            self.relative_positions = nn.Embedding(2 * config.relative_span, config.hidden_size)
            nn.init.normal_(self.relative_positions.weight, std=config.initializer_range)

    def adopt_modules(self, stock: nn.Module) -> None:
        for name in self.projection_names:
            setattr(self, name, getattr(stock, name))

    def get_projections(self) -> list[Any]:
        return [getattr(self, name) for name in self.projection_names]

    def project_output(self, mixed: Tensor) -> Tensor:
        """For a backbone whose output projection is inside its attention module."""
        return mixed

    def build_variant(self) -> Attention:
        config = self.config
        if config.num_encoding_heads == 0:
            return DotProduct(config, config.num_attention_heads)
        variant = VARIANTS[config.attention_type]
        if variant.causal_only and not config.is_decoder:
            raise ValueError(f"{variant.__name__} is causal only, and this model sees in both directions")
        heads = config.num_encoding_heads or config.num_attention_heads
        arguments = {key: value for key, value in (config.attention_args or {}).items() if variant.takes(key)}
        with torch.device("cpu"):  # `from_pretrained` builds on the meta device, where nothing can be computed
            return variant(config, heads, **arguments)

    def get_variants(self) -> list[Attention]:
        """The attention under test, and then the dot product for any heads that are left."""
        return [self.variant] if self.other_heads is None else [self.variant, self.other_heads]

    def replace_projection(self, name: str, attribute: str) -> None:
        default = getattr(self, attribute)
        custom = self.variant.projection(name, default)
        if custom is default or (custom is None and self.other_heads is not None):
            return
        if self.other_heads is not None:
            raise ValueError(f"a variant that replaces the {name} projection needs all heads: num_encoding_heads=None")
        if self.config.variants_as_in_0_2 and isinstance(custom, nn.Linear):
            nn.init.normal_(custom.weight, std=self.config.initializer_range)
            bias = None if self.config.disable_bias else nn.Parameter(torch.zeros(custom.out_features))
            custom.register_parameter("bias", bias)
        setattr(self, attribute, custom)
        self.replaced_shapes[attribute] = default.weight.shape

    def attend(self, hidden: Tensor, token_indices: Tensor | None, metadata: AttentionMetadata) -> Mixture:
        """`hidden` is (B, T, hidden_size); or with `token_indices`, only those tokens: (N, hidden_size)."""
        sequences = hidden if token_indices is None else scatter_tokens(hidden, token_indices, metadata.padding)
        projections = self.get_projections()
        projected = run_joined_projections(projections, hidden, token_indices, metadata.padding)
        if projected is None:
            shape = *sequences.shape[:2], self.config.num_attention_heads * self.variant.head_size
            projected = [sequences.new_zeros(shape) if each is None else each(sequences) for each in projections]
        q, k, v = map(self.split_heads, projected)
        bias = self.compute_position_bias(q, k, metadata)
        mixed, weights = self.run_variants(q, k, v, sequences, bias, metadata)
        mixed = mixed.transpose(1, 2).flatten(2)  # (B, T, hidden_size)
        if token_indices is not None:
            mixed = mixed.flatten(0, 1).index_select(0, token_indices)
        return mixed, weights

    def split_heads(self, x: Tensor) -> Tensor:
        """(B, T, heads·d) -> (B, H, T, d). If there are fewer than H, neighbours share one."""
        x = x.unflatten(-1, (-1, self.variant.head_size)).transpose(1, 2)
        group_size = self.config.num_attention_heads // x.shape[1]
        return x if group_size == 1 else x.repeat_interleave(group_size, dim=1)

    def compute_position_bias(self, q: Tensor, k: Tensor, metadata: AttentionMetadata) -> Tensor | None:
        """(B, H, T, T), or (1, H, T, T) if it is the same for every sequence."""
        _, H, T, _ = q.shape
        if self.positions == "relative" and "relative" in metadata.fused_ops:
            return metadata.fused_ops["relative"](self.offset_bias, T)[None]
        if self.positions == "relative":
            return relative(self.offset_bias, get_offsets(T, q.device))[None]
        if self.positions == "alibi":
            return alibi(H, get_offsets(T, q.device).abs())
        if self.positions == "disentangled":
            table = F.layer_norm(self.relative_positions.weight, (self.config.hidden_size,))[None]
            position_q, position_k = (self.split_heads(each(table)) for each in self.get_projections()[:2])
            return disentangled(q, k, position_q, position_k, get_offsets(T, q.device))
        return None

    def run_variants(
        self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, bias: Tensor | None, metadata: AttentionMetadata
    ) -> Mixture:
        if self.other_heads is None:
            return self.run_variant(0, q, k, v, hidden, bias, metadata)

        def run_heads(index: int, heads: slice) -> Mixture:
            head_bias = None if bias is None or self.get_variants()[index].own_positions else bias[:, heads]
            return self.run_variant(index, q[:, heads], k[:, heads], v[:, heads], hidden, head_bias, metadata)

        mixed, weights = run_heads(0, slice(self.variant.heads))
        other_mixed, other_weights = run_heads(1, slice(self.variant.heads, None))
        if weights is not None and other_weights is not None:
            weights = torch.cat([weights, other_weights], dim=1)
        return torch.cat([mixed, other_mixed], dim=1), weights

    def run_variant(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, bias: Tensor | None,
        metadata: AttentionMetadata,
    ) -> Mixture:  # fmt: skip
        """The steps of one of `get_variants`, on its own heads."""
        variant = self.get_variants()[index]
        hints = self.build_mask_hints(variant, q, bias, metadata)
        variant.shared, variant.mask_hints = metadata.shared, hints
        variant.fused_op = metadata.fused_ops.get(self.fused_op_names[index] or "")
        try:
            q, k, v = variant.make_qkv(hidden, q, k, v)
            if self.positions == "rotary" and not variant.own_positions:
                q, k = self.apply_rotary(q, metadata), self.apply_rotary(k, metadata)
            assert hints.mask is not None
            bias = None if hints.bias is None else hints.bias.to(q.dtype)
            return variant.mix(q, k, v, hidden, bias, hints.mask)
        finally:
            variant.shared, variant.mask_hints, variant.fused_op = {}, MaskHints(), None

    def apply_rotary(self, x: Tensor, metadata: AttentionMetadata) -> Tensor:
        if metadata.rotation is None:
            return rotary(x, self.config.rope_theta or 10_000)
        cos, sin = (table[:, None, :, : x.shape[-1] // 2] for table in metadata.rotation)  # their halves are equal
        return rotate(x, cos, sin)

    def build_mask_hints(
        self, variant: Attention, q: Tensor, bias: Tensor | None, metadata: AttentionMetadata
    ) -> MaskHints:
        """The bias and the mask in the shapes that `variant` takes, and what is known of their structure."""
        B, H, T, _ = q.shape
        is_windowed = self.config.context_size is not None
        if variant.padding_only:
            mask = q.new_ones(B, 1, 1, T, dtype=torch.bool) if metadata.padding is None else metadata.padding
            if is_windowed:  # such a variant can be given a window only as a bias
                in_window = build_attention_mask(self.config, None, T, q.device)
                bias = torch.where(in_window, 0.0 if bias is None else bias, -math.inf)
        else:
            assert metadata.visible is not None
            mask = metadata.visible.expand(B, 1, T, T)
        return MaskHints(
            causal=self.config.is_decoder,
            lengths=metadata.lengths,
            windowed=is_windowed,
            bias=None if bias is None else bias.to(q.dtype).expand(B, H, T, T),
            mask=mask,
            compact_bias=bias,
            compact_mask=metadata.visible if is_windowed or metadata.padding is not None else None,
        )

    def needs_full_mask(self) -> bool:
        return not all(variant.padding_only for variant in self.get_variants())

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        shared_by_layer: dict[int, dict[str, Tensor]] | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        **kwargs: object,
    ) -> Mixture:
        """As Hugging Face calls it: the mask is None, booleans, or numbers to add to the scores."""
        if kwargs.get("cache") is not None:
            raise ValueError("a swapped attention keeps no cache of keys and values; pass use_cache=False")
        # Each layer changes a copy, so that running it again in the backward pass finds what it found before.
        states = {} if shared_by_layer is None else shared_by_layer
        shared = states[self.config.layer] = dict(states.get(self.config.layer - 1, {}))
        if attention_mask is None:
            return self.attend_sequences(hidden_states, None, shared, position_embeddings)

        # A variant may shift or convolve, so it must never find padding before a token. Padding moves to the end.
        B, T, _ = hidden_states.shape
        mask = attention_mask if attention_mask.dtype == torch.bool else attention_mask == 0
        mask = mask.expand(B, 1, T, T)
        order = (~mask.any(2)[:, 0]).argsort(dim=1, stable=True)
        inverse = order.argsort(dim=1)
        hidden = hidden_states.take_along_dim(order[..., None], dim=1)
        if position_embeddings is not None:
            cos, sin = (table.take_along_dim(order[..., None], dim=1) for table in position_embeddings)
            position_embeddings = cos, sin
        mixed, weights = self.attend_sequences(hidden, permute_pairs(mask, order), shared, position_embeddings)
        mixed = mixed.take_along_dim(inverse[..., None], dim=1)
        return mixed, None if weights is None else permute_pairs(weights, inverse)

    def attend_sequences(
        self, hidden: Tensor, mask: Tensor | None, shared: dict[str, Tensor], rotation: tuple[Tensor, Tensor] | None
    ) -> Mixture:
        padding = None if mask is None else mask.any(2, keepdim=True)
        T = hidden.shape[1]
        visible = build_attention_mask(self.config, mask, T, hidden.device) if self.needs_full_mask() else None
        # Variants mix in fp32 as autocast allows, so weights that were loaded in half precision need it too.
        needs_autocast = hidden.element_size() == 2 and not torch.is_autocast_enabled(hidden.device.type)
        with torch.autocast(hidden.device.type, hidden.dtype) if needs_autocast else nullcontext():
            mixed, weights = self.attend(hidden, None, AttentionMetadata(padding, visible, shared, rotation=rotation))
        return self.project_output(mixed.to(hidden.dtype)), weights


def permute_pairs(pairs: Tensor, order: Tensor) -> Tensor:
    """Reorder both the queries and the keys of (B, H, T, T) by `order`, which is (B, T)."""
    return pairs.take_along_dim(order[:, None, :, None], dim=2).take_along_dim(order[:, None, None], dim=3)


class NoPositions(nn.Module):
    """Stands in for the position table, which BERT adds whatever its config says."""

    def forward(self, position_ids: Tensor) -> Tensor:
        return torch.zeros((), device=position_ids.device)


class BertSelfAttention(SelfAttention, bert.BertSelfAttention):
    """Hugging Face collects `output_attentions` from modules of its own class."""


class Backbone:
    """Where things are in BERT, and how one of its layers runs. `base` is a model without its head."""

    model_type = "bert"
    config_class: type[SwapConfig] = DabertConfig
    attention_class: type[SelfAttention] = BertSelfAttention
    stock_positions = "absolute"
    is_causal_only = False
    # Paths of submodules: the first two in the base model, and the others in a layer
    stack_path, layers_path = "encoder", "encoder.layer"
    attention_path = "attention.self"
    attention_block_path = "attention"  # what freeze=all_but_attention trains
    joint_projection_name: str | None = None  # if stock weights hold query, key and value as one matrix
    renamed_settings: dict[str, str] = {}  # Hugging Face's key, and the setting that it takes its value from
    extra_keys: tuple[str, ...] = ()  # other keys of a loaded config.json that the weights depend on

    def get_layers(self, base: nn.Module) -> Any:
        return base.get_submodule(self.layers_path)

    def get_window(self, config: Any, layer: int) -> int | None:
        return None

    def get_max_length(self, position_count: int, pad_token_id: int) -> int:
        """With absolute positions."""
        return position_count

    def build_stock_attention(self, config: Any, layer: int) -> nn.Module:
        return bert.BertSelfAttention(config)

    def get_value_and_output_weights(self, layer: Any) -> list[Tensor]:
        """Before the swap."""
        return [layer.attention.self.value.weight, layer.attention.output.dense.weight]

    def embed(self, base: Any, ids: Tensor, segments: Tensor, positions: Tensor) -> Tensor:
        return base.embeddings(input_ids=ids, token_type_ids=segments, position_ids=positions)

    def compute_rotation(
        self, base: Any, layer: int, hidden: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        return None

    def begin_layer(self, layer: Any, hidden: Tensor) -> Tensor:
        """What the attention is given."""
        return hidden

    def finish_layer(self, layer: Any, mixed: Tensor, hidden: Tensor) -> Tensor:
        """All that follows the attention. `hidden` is the layer's input."""
        return layer.feed_forward_chunk(layer.attention.output(mixed, hidden))

    def finish_stack(self, base: Any, hidden: Tensor) -> Tensor:
        return hidden

    def read_settings(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The inverse of `complete_config`: the settings that a `config.json` implies."""
        config = self.config_class(**{key: value for key, value in stored.items() if key != "model_type"}).to_dict()
        is_ours = "DNN_layers" in stored  # some stock models name their positions, and ignore that key
        settings = {setting: config[key] for key, setting in self.renamed_settings.items()}
        settings["position_embedding_type"] = stored["position_embedding_type"] if is_ours else self.stock_positions
        settings["is_decoder"] = self.is_causal_only or config["is_decoder"]
        return settings | {"backbone_config": {key: config[key] for key in self.extra_keys} or None}

    def complete_config(self, values: dict[str, Any]) -> dict[str, Any]:
        """From settings to the keywords of `config_class`."""
        return values | {key: values[setting] for key, setting in self.renamed_settings.items()}


def swap_layers(model: Any, backbone: Backbone, config: SwapConfig) -> None:
    """The swap: each layer's attention module gives way to one that runs the variant."""
    base = model.base_model
    if backbone.stock_positions == "absolute" and "absolute" not in config.list_by_layer("position_embedding_type"):
        base.embeddings.position_embeddings = NoPositions()
    for index, layer in enumerate(backbone.get_layers(base)):
        stock = layer.get_submodule(backbone.attention_path)
        layer_config = config.select_layer(index, backbone.get_window(config, index))
        layer.set_submodule(backbone.attention_path, backbone.attention_class(layer_config, stock))
    base.get_submodule(backbone.stack_path).register_forward_pre_hook(begin_forward, with_kwargs=True)
    model.register_forward_hook(partial(end_forward, backbone.stack_path))


class Model(PreTrainedModel):
    """Any of the models below. It makes the swap inside `__init__`, so that the swap survives `from_pretrained`."""

    config_class: type[SwapConfig] = DabertConfig
    backbone = Backbone()
    all_tied_weights_keys: dict[str, str]
    _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = False  # their masks are no tensors

    def __init__(self, config: SwapConfig) -> None:
        # The backbone's own weights are drawn first, so that runs of one seed share them whatever the variant.
        super().__init__(config)
        for name, module in list(self.named_modules()):
            if type(module) is nn.Dropout:
                self.set_submodule(name, Dropout(module.p))
            elif config.disable_bias and hasattr(module, "bias"):
                module.register_parameter("bias", None)
        initialise_for_short_run(self)
        swap_layers(self, self.backbone, config)
        self.declare_saved_buffers()
        self.declare_tied_weights()

    def get_layers(self) -> Any:
        return self.backbone.get_layers(self.base_model)

    def get_attentions(self) -> list[SelfAttention]:
        return [layer.get_submodule(self.backbone.attention_path) for layer in self.get_layers()]

    def is_in_attention(self, tensor_name: str) -> bool:
        return f".{self.backbone.attention_path}." in tensor_name

    def compute_losses(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """ModernBERT overrides this, since it has a submodule named `head`."""
        return self.head(hidden, batch)

    def set_progress(self, fraction: float | Tensor) -> None:
        """A number is kept in the config, so that a saved model behaves as it did when it was tested."""
        if not isinstance(fraction, Tensor):
            self.config.training_progress = fraction
        for attention in self.get_attentions():
            attention.variant.progress = fraction

    def is_stock(self) -> bool:
        """Whether Hugging Face's own class computes the same function."""
        config = self.config
        plain_variants = all(
            type(each.variant) is DotProduct and each.fused_op_names[0] for each in self.get_attentions()
        )
        plain_positions = set(config.list_by_layer("position_embedding_type")) == {self.backbone.stock_positions}
        return plain_variants and plain_positions and config.context_size is None and not config.disable_bias

    def declare_saved_buffers(self) -> None:
        """A variant's non-persistent buffers are saved too. One whose shape has changed is a cache, and is rebuilt."""
        for name, buffer in list(self.base_model.named_buffers()):
            if (self.config.saved_buffers or {}).get(name) == list(buffer.shape):
                owner, _, buffer_name = name.rpartition(".")
                self.base_model.get_submodule(owner).register_buffer(buffer_name, buffer)

    def declare_tied_weights(self) -> None:
        """Hugging Face saves a tensor that has two names only if it is told. A variant may keep what it returns."""
        tied = {a: b for a, b in self.all_tied_weights_keys.items() if not (self.config.disable_bias and "bias" in a)}
        first_names: dict[Tensor, str] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            if self.is_in_attention(name) and first_names.setdefault(tensor, name) != name:
                tied[name] = first_names[tensor]
        self._tied_weights_keys, self.all_tied_weights_keys = tied, dict(tied)

    def _init_weights(self, module: nn.Module) -> None:
        is_head_without_bias = hasattr(module, "decoder") and getattr(module, "bias", True) is None
        if not is_head_without_bias:
            super()._init_weights(module)

    def initialize_weights(self) -> None:
        """After loading, the swap's tensors that the file lacked get their own initialisation, not the backbone's."""
        super().initialize_weights()
        for attention in (module for module in self.modules() if isinstance(module, SelfAttention)):
            tensors = dict(attention.named_parameters()) | dict(attention.named_buffers())
            if all(getattr(tensor, "_is_hf_initialized", False) for tensor in tensors.values()):
                continue  # drawing a large model's weights takes seconds
            stock = self.backbone.build_stock_attention(self.config, attention.config.layer)
            stock.apply(self._init_weights)
            fresh = type(attention)(attention.config, stock)
            initial = dict(fresh.named_parameters()) | dict(fresh.named_buffers())
            for name, tensor in tensors.items():
                initialization.copy_(tensor, initial[name])


def begin_forward(stack: nn.Module, arguments: object, keywords: dict[str, object]) -> tuple[object, object]:
    """In Hugging Face's own forward pass: a new dict for what the layers share."""
    vars(stack)["shared_by_layer"] = shared_by_layer = dict[int, dict[str, Tensor]]()
    return arguments, keywords | {"shared_by_layer": shared_by_layer}


def end_forward(stack_path: str, model: Any, arguments: object, outputs: object) -> None:
    """So that `Trainer` also trains with a variant's `add_loss`."""
    shared_by_layer = vars(model.base_model.get_submodule(stack_path)).pop("shared_by_layer", {})
    shared = shared_by_layer.get(model.config.num_hidden_layers - 1, {})
    if model.training and ADDED_LOSS in shared and isinstance(outputs, ModelOutput) and "loss" in outputs:
        outputs.loss = outputs.loss + shared[ADDED_LOSS]


# Initialisation. BERT draws every matrix from a normal distribution of `initializer_range`. From there a small model
# ignores its attention for thousands of steps. A variant's weights stay as its own code made them.


@torch.no_grad()
def initialise_for_short_run(model: Model) -> None:
    config = model.config
    if config.position_start == "sinusoid" and model.backbone.stock_positions == "absolute":
        # Neighbours begin alike, so attention can find them without first learning what a position is.
        table = model.base_model.embeddings.position_embeddings.weight
        positions, size = table.shape
        angles = torch.arange(positions)[:, None] * torch.logspace(1, -6, (size + 1) // 2, base=2)
        waves = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
        table.copy_(0.04 * waves[:, :size])
    if config.value_start_range:
        # Larger value and output matrices let what attention fetches count from the first step.
        for layer in model.get_layers():
            for weight in model.backbone.get_value_and_output_weights(layer):
                weight *= config.value_start_range / config.initializer_range
    if config.head_start == "identity":
        # The word head's dense layer passes its input on: the bias lifts it to where GELU is a straight line.
        for module in model.modules():
            if type(module).__name__ in ("BertPredictionHeadTransform", "RobertaLMHead", "ModernBertPredictionHead"):
                nn.init.eye_(module.dense.weight)
                if module.dense.bias is not None:
                    module.dense.bias.fill_(2)


def build_offset_bias(config: SwapConfig) -> Tensor:
    """A steep ALiBi, so that attention begins on a token's neighbours."""
    distance = torch.arange(1 - config.relative_span, config.relative_span).abs()
    by_head = alibi(config.num_attention_heads, distance).view(config.num_attention_heads, -1)
    return 4 * by_head.T.contiguous()  # (offsets, H)


# Parameter groups: which weights get which optimiser. `build_param_groups` in harness/train/optim.py applies this.


class ParameterOptions(NamedTuple):
    muon: bool  # if the run's optimizer is "muon". All other weights get AdamW
    decays: bool
    rate_factor: float = 1.0  # times the learning rate


def get_parameter_options(model: Model, position_rate_factor: float) -> dict[Tensor, ParameterOptions]:
    """The encoder's linear layers get Muon, a variant's too. Matrices and embeddings decay, and nothing else does."""
    linear = {module.weight for module in model.get_layers().modules() if isinstance(module, nn.Linear)}
    options = {weight: ParameterOptions(muon=weight in linear, decays=weight.ndim > 1) for weight in model.parameters()}
    for attention in model.get_attentions():
        variant = attention.variant
        like_bert = variant.trained_like_bert and not model.config.variants_as_in_0_2
        tables = {module.weight for module in variant.modules() if isinstance(module, nn.Embedding)}
        for weight in variant.parameters():
            # A bare matrix that reads or writes the hidden states is a linear layer in all but name.
            is_bare = weight.ndim == 2 and model.config.hidden_size in weight.shape and min(weight.shape) > 1
            is_matrix = like_bert and (weight in linear or (is_bare and weight not in tables))
            options[weight] = ParameterOptions(muon=is_matrix, decays=is_matrix, rate_factor=variant.rate_factor)
        if attention.positions == "relative":
            options[attention.offset_bias] = ParameterOptions(
                muon=False, decays=False, rate_factor=position_rate_factor
            )
    return options


def get_trainable_parameters(model: Model, freeze: str | None) -> set[Tensor]:
    if freeze == "all_but_attention":
        blocks = [layer.get_submodule(model.backbone.attention_block_path) for layer in model.get_layers()]
        return {weight for block in blocks for weight in block.parameters()}
    if freeze == "all_but_variant":
        return {weight for attention in model.get_attentions() for weight in attention.variant.parameters()}
    return set(model.parameters())


# The heads. Each maps the hidden states at `label_indices` to a loss and the logits for each.


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    return F.cross_entropy(logits.float(), labels, reduction="none"), logits


class WordModel(Model):
    """A model that predicts tokens."""

    def transform_for_decoder(self, hidden: Tensor) -> Tensor:
        return self.cls.predictions.transform(hidden)

    def head(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return cross_entropy(self.get_output_embeddings()(self.transform_for_decoder(hidden)), batch.labels)


class ClassifierModel(Model):
    """It reads one token of each sequence. A backbone adds `classify`."""

    def __init__(self, config: SwapConfig) -> None:
        super().__init__(config)
        if self.num_labels == 1:
            self.get_classifier().register_forward_hook(self.to_label_units)

    def to_label_units(self, classifier: nn.Module, inputs: object, standardised: Tensor) -> Tensor:
        return standardised.float() * self.config.label_std + self.config.label_mean

    @torch.no_grad()
    def set_label_scale(self, mean: float, std: float) -> None:
        """Change `label_mean` and `label_std`, and the classifier's weights so that the predictions stay the same."""
        config, bias = self.config, self.get_classifier().bias
        self.get_classifier().weight *= config.label_std / std
        if bias is not None:  # without one, the mean cannot move
            bias.copy_((bias * config.label_std + (config.label_mean - mean)) / std)
            config.label_mean = mean
        config.label_std = std

    def get_classifier(self) -> nn.Linear:
        return self.classifier

    def is_stock(self) -> bool:
        is_unscaled = (self.config.label_mean, self.config.label_std) == (0, 1)
        return super().is_stock() and is_unscaled and not self.config.is_decoder  # a causal one reads the last token

    def head(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 would round a score to two digits
            logits = self.classify(hidden.float())
        if self.num_labels > 1:
            return cross_entropy(logits, batch.labels)
        losses = (logits[:, 0] - batch.labels) ** 2
        # The value is in the labels' units. The gradient is that of standardised labels, whatever their scale.
        return losses.detach() + (losses - losses.detach()) / self.config.label_std**2, logits


class SpanModel(Model):
    def score_boundaries(self, hidden: Tensor) -> Tensor:
        return self.qa_outputs(hidden)

    def head(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Every token has a label, which has bit 1 set if the answer starts there, and bit 2 if it ends."""
        logits = self.score_boundaries(hidden).float()  # (M, 2)
        B, T = batch.input_ids.shape
        positions, is_token = batch.get_label_positions(), (batch.weights > 0)[:, None]
        # Cross-entropy over a sequence's tokens: the log of their total, minus the logit of the answer.
        by_sequence = logits.new_zeros(B * T, 2).index_add(0, positions, logits * is_token).view(B, T, 2)
        totals = by_sequence.masked_fill(~batch.attention_mask[..., None], -torch.inf).logsumexp(1)  # (B, 2)
        is_answer = torch.stack([batch.labels & 1, batch.labels >> 1], dim=1)
        return ((totals[positions // T] - logits) * is_answer).sum(1), logits


# BERT with each head


class DabertModel(Model, bert.BertModel):
    """No head at all, for `AutoModel`."""


class DabertForMaskedLM(WordModel, bert.BertForMaskedLM):
    pass


class DabertLMHeadModel(WordModel, bert.BertLMHeadModel):
    pass


class DabertForPreTraining(WordModel, bert.BertForPreTraining):
    def head(self, hidden: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """A sequence's first token chooses between the first two logits: next sentence, or not."""
        words, pairs = self.cls(hidden, self.bert.pooler(hidden[:, None]))
        pairs = F.pad(pairs, (0, words.shape[1] - 2), value=-torch.inf)  # as wide as the words, so one loss serves
        is_first = batch.get_label_positions() % batch.input_ids.shape[1] == 0
        return cross_entropy(torch.where(is_first[:, None], pairs, words), batch.labels)


class DabertForSequenceClassification(ClassifierModel, bert.BertForSequenceClassification):
    def classify(self, hidden: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.bert.pooler(hidden[:, None])))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: object,
    ) -> SequenceClassifierOutput:
        if not self.config.is_decoder:
            return super().forward(input_ids, attention_mask, labels=labels, **kwargs)
        # Under a causal mask only the last token has seen the whole text.
        outputs = self.bert(input_ids, attention_mask, **kwargs | {"return_dict": True})
        last = -1 if attention_mask is None else attention_mask.cumsum(1).argmax(1)
        logits = self.classify(outputs.last_hidden_state[torch.arange(len(outputs.last_hidden_state)), last])
        loss = None if labels is None else self.loss_function(labels, logits, self.config)
        return SequenceClassifierOutput(loss, logits, outputs.hidden_states, outputs.attentions)


class DabertForQuestionAnswering(SpanModel, bert.BertForQuestionAnswering):
    pass


MODEL_CLASSES: dict[type[Model], type[Model]] = {
    model_class: model_class
    for model_class in (
        DabertModel, DabertForMaskedLM, DabertLMHeadModel, DabertForPreTraining, DabertForSequenceClassification,
        DabertForQuestionAnswering,
    )
}  # fmt: skip
