"""Infers a checkpoint's layers, which it does not record, from the names and shapes of its tensors."""

import enum
import re
from collections.abc import Mapping
from typing import Any

Shape = tuple[int, ...]

# Model types begin with these if their stacks of experts are [E, K, N].
_INPUTS_FIRST_MODELS = ("gpt_oss", "llama4", "aria")
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


class Kind(enum.StrEnum):
    """A `Kind` says what a tensor of two or more axes is. Its value completes the words "it is" in a message."""

    LINEAR = "a linear layer"
    HEAD = "a head"
    TOWER = "in a vision or audio tower"
    TABLE = "an embedding or a norm"
    ROUTER = "a router"
    CONV1D = "a Conv1D, stored as [K, N]"
    OTHER = "a stack of experts, a convolution or a bare parameter"


# These match the dotted parts of a module's name, as transformers and GGUF have them.
TOWER = (
    r"vis(ion|ual)\w*|\w+_vision_model|vit|vit_\w+|(audio|image|video)(_tower|_encoder|_model|_adapter)?|sam_model"
    r"|vqmodel|qformer|resampler\w*|\w*(projector|aligner|connector|merger)(_list)?|mlp1|mlp_AR|patch_merge_mlp"
)
_KINDS = {
    Kind.TABLE: r"embed|embd|norm|(^|\.)(wte|wpe|vte|shared|codebook|\w+_(emb|tokens?|bias)|quer\w+_feat\w*)$"
    r"|(^|\.)reference_points$",
    Kind.ROUTER: r"router|(^|\.)(gate|gate\.wg|\w+_gate_inp\w*|shared_expert_gate)$",
    Kind.HEAD: r"(^|\.)((\w+_)?heads?|cls)(\.|$)|(^|\.)(classifier|score|output_layer)$|^((language_)?model\.)?output$",
}
# These models' heads are tied to the embedding, and so have no tensor, and are not called lm_head.
_TIED_HEADS = {
    "biogpt": "output_projection",
    "distilbert": "vocab_projector",
    "electra": "generator_lm_head",
    "gpt_neox_japanese": "embed_out",
    "granite_speech5_ctc": "ctc_head",
    "modernbert": "decoder",
    "modernbert-decoder": "decoder",
    "trocr": "output_projection",
    "whisper": "proj_out",
    "xlm": "pred_layer.proj",
    "xlnet": "lm_loss",
}
# Servers concatenate the matrices that one line matches, where they have the same parent.
_FUSED = (
    r"[qkv](_proj)?|(w|to_|linear_|attn_)[qkv]|query|key|value|w?q_a(_proj)?|w?kv(_a\w*)?|[abg]_proj|[fg]_a_proj|wgate",
    r"(gate|up)_proj|w[13]|wi_[01]|ffn_(gate|up)",
    r"in_proj_(qkv|z)",
    r"in_proj_[ab]",
    r"[fg]_b_proj",
    r"add_[qkv]_proj",
)
_EXPERTS = re.compile(r"(.*\.)?experts(?=\.\d+\.)", re.DOTALL)
_STACK = re.compile(r"(.*\.)?(gate_up|down)_proj", re.DOTALL)


def kinds(shapes: Mapping[str, Shape], config: Mapping[str, Any]) -> dict[str, Kind]:
    """Classifies each tensor of two or more axes."""
    text_config = config.get("text_config")
    vocabulary = (text_config if isinstance(text_config, dict) else config).get("vocab_size")
    has_conv1d = _has_conv1d(shapes, model_type(config))

    def kind(name: str, shape: Shape) -> Kind:
        module = name.removesuffix(".weight")
        if named := kind_by_name(module):
            return named
        if len(shape) > 2 or module == name:
            return Kind.OTHER
        if has_conv1d and _is_conv1d_name(module):
            return Kind.CONV1D
        if shape[0] == vocabulary and not re.search(r"\.\d+\.", name):
            return Kind.TABLE
        is_bare_tower = model_type(config).startswith("cosmos3") and module.startswith("blocks.")
        return Kind.TOWER if is_in_tower(module) or is_bare_tower else Kind.LINEAR

    found = {name: kind(name, shape) for name, shape in shapes.items() if len(shape) >= 2}
    if Kind.LINEAR in found.values():
        return found
    # With no linear layer outside it, the tower is the whole model.
    return {name: Kind.LINEAR if kind is Kind.TOWER else kind for name, kind in found.items()}


def model_type(config: Mapping[str, Any]) -> str:
    return str(config.get("model_type") or "").lower()


def is_in_tower(module: str) -> bool:
    return bool(re.search(rf"(^|\.)({TOWER})(\.|$)", module))


def kind_by_name(module: str) -> Kind | None:
    """Returns what a module's name alone shows it to be, or None if it may be a linear layer."""
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, module)), None)


def stores_inputs_first(model_type: str) -> bool:
    """Says whether a model type stores its stacks of experts as [E, K, N], and not [E, N, K]."""
    return model_type.startswith(_INPUTS_FIRST_MODELS)


def tied_heads(config: Mapping[str, Any]) -> set[str]:
    """Names the linear layers that a model may have although its checkpoint has no tensor for them."""
    return {"lm_head", _TIED_HEADS.get(model_type(config), "lm_head")}


def fused_group(name: str) -> str:
    """Returns a key that is equal for the weights that servers concatenate, such as q, k and v."""
    parent, _, leaf = name.removesuffix(".weight").rpartition(".")
    return next((f"{parent} {pattern}" for pattern in _FUSED if re.fullmatch(pattern, leaf)), name)


def experts_of(name: str) -> str | None:
    """Returns the module that holds all of a layer's numbered experts, for a name inside one of them."""
    return match[0] if (match := _EXPERTS.match(name)) else None


def stacks_beside(name: str) -> tuple[str, ...]:
    """Names a layer's `gate_up_proj` and `down_proj` stacks, given either. It names none for another tensor."""
    match = _STACK.fullmatch(name)
    return tuple(f"{match[1] or ''}{stack}_proj" for stack in ("gate_up", "down")) if match else ()


def are_inputs_first(*shapes: Shape) -> bool | None:
    """Says whether a layer's two stacks are [E, K, N] and not [E, N, K]. None means that their shapes do not tell."""
    match shapes:
        case (_, a, b), (_, c, d) if (a, b) in ((d, 2 * c), (2 * d, c)):
            return a == d
    return None


def _is_conv1d_name(module: str) -> bool:
    return module.rpartition(".")[2] in ("c_attn", "q_attn", "c_proj", "c_fc")


def _has_conv1d(shapes: Mapping[str, Shape], model_type: str) -> bool:
    """Says whether the layers that have GPT-2's names are `Conv1D`s, stored as [K, N].

    Other models give those names to linear layers. Only a `Conv1D` has its outputs, and so its bias's size, last.
    """
    for name, shape in shapes.items():
        if len(shape) == 2 and _is_conv1d_name(module := name.removesuffix(".weight")) and shape[0] != shape[1]:
            if (bias := shapes.get(f"{module}.bias")) is not None:
                return bias == shape[1:]
            if module.endswith("c_attn"):
                return shape[0] < shape[1]
    return model_type.startswith(_CONV1D_MODELS)
