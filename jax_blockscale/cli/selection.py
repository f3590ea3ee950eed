"""Decides which tensors `jax-blockscale quantize` takes, and along which axis."""

import fnmatch
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jax_blockscale import checks
from jax_blockscale.checkpoints.files.stored import swap_last_two
from jax_blockscale.checkpoints.layouts import conventions, layers
from jax_blockscale.checkpoints.layouts.conventions import Model
from jax_blockscale.checkpoints.layouts.entries import quantized_type, type_like
from jax_blockscale.checkpoints.layouts.layers import Kind
from jax_blockscale.formats import Format

_NO_PLACE = "in a layer whose K ends inside a block, which other tools cannot read"


class Choice(NamedTuple):
    """A `Choice` says what one tensor is quantized to."""

    type: Any  # a `QuantizedArray` of `ShapeDtypeStruct`s
    is_transposed: bool = False  # a plain [E, K, N] stack becomes [E, N, K], as `load` returns experts


class Selection(NamedTuple):
    """A `Selection` holds the tensors to quantize, and the reasons for leaving others plain."""

    chosen: dict[str, Choice]
    left: dict[str, str]  # for each matrix that stays plain unasked, words that complete "it is"


def select(
    model: Model, formats: Mapping[str, Format | None], include: Sequence[str], exclude: Sequence[str]
) -> Selection:
    """Chooses the tensors. Each gets the format of the first pattern in `formats` that matches its name."""
    entries = model.entries
    kinds = layers.kinds({name: entry.type.shape for name, entry in entries.items()}, model.config)
    possible = {name: kind for name, kind in kinds.items() if entries[name].type.dtype in checks.FLOAT_DTYPES}
    excluded = _matching(list(entries), exclude, "--exclude", "tensor")
    format_of: dict[str, Format | None] = {}
    for pattern, own in reversed(list(formats.items())):
        format_of |= dict.fromkeys(_matching(list(entries), [pattern], "--format", "tensor"), own)
    choices = {
        name: _choice(name, kind, model, format)
        for name, kind in possible.items()
        if name not in excluded and (format := format_of.get(name))
    }
    left: dict[str, str] = {}
    if include:
        requested = _matching(list(possible), include, "--include", "floating-point matrix")
    else:
        left = _left_alone(possible, choices, model)
        left = {name: reason for name, reason in left.items() if name not in formats}  # a whole name asks for it
        requested = possible.keys() - left.keys()

    # What is in its format already is copied, unless it must share a new tensor scale.
    wanted = {name: format_of[name] for name in requested & choices.keys()}
    changing = {name for name, format in wanted.items() if getattr(entries[name].type, "format", None) != format}
    fused = {layers.fused_group(name) for name in changing if wanted[name] is Format.NVFP4}
    chosen = {
        name: choice
        for name, choice in choices.items()
        if name in changing or (wanted.get(name) is Format.NVFP4 and layers.fused_group(name) in fused)
    }
    left = {name: reason for name, reason in left.items() if name in choices and not entries[name].is_quantized}
    if not chosen:
        surprising = [name for name in left if kinds[name] in (Kind.LINEAR, Kind.CONV1D)]
        example = f" ({surprising[0]} is {left[surprising[0]]})" if surprising else ""
        raise ValueError(
            f"there is nothing to quantize to {names_of(formats.values())}{example}; see what inspect lists, and "
            "choose with --include"
        )

    after = with_types(chosen, model)
    is_private = not conventions.has_public_scheme(after)
    could_be_public = all(choice.type.format in conventions.COMPRESSED_FORMATS for choice in chosen.values())
    if is_private and not include and could_be_public and not _is_private(model):
        odd = next((name for name, entry in after.quantized.items() if entry.type.ndim > 2), None)
        odd = odd or next(name for name in after.quantized if not conventions.is_public(name, after))
        raise ValueError(
            f"no scheme that other tools read holds {odd}, in {after.entries[odd].type.format}, with the other "
            "weights; to write a file that only jax_blockscale reads, choose the tensors with --include"
        )
    return Selection(chosen, left)


def names_of(formats: Iterable[Format | None]) -> str:
    return " and ".join(dict.fromkeys(filter(None, formats))) or "none"


def _left_alone(kinds: dict[str, Kind], choices: dict[str, Choice], model: Model) -> dict[str, str]:
    """Returns the matrices that are not quantized by default, each with the reason."""
    taken = (Kind.LINEAR, Kind.TOWER, Kind.CONV1D, Kind.OTHER)  # kinds that are taken if they are quantized already
    left = {
        name: str(kind)
        for name, kind in kinds.items()
        if kind is not Kind.LINEAR and not (kind in taken and model.entries[name].is_quantized)
    }
    if any(each.type.format not in conventions.COMPRESSED_FORMATS for each in choices.values()) or _is_private(model):
        return left
    after = with_types(choices, model)
    unfit = {name for name in choices.keys() - left.keys() if not conventions.is_public(name, after)}
    # Loaders run all of a layer's experts under one scheme.
    unfit_experts = set(map(layers.experts_of, unfit)) - {None}
    return left | {name: _NO_PLACE for name in kinds if name in unfit or layers.experts_of(name) in unfit_experts}


def _choice(name: str, kind: Kind, model: Model, format: Format) -> Choice:
    old = model.entries[name].type
    if model.entries[name].is_quantized:
        return Choice(type_like(old, format))
    swapped = swap_last_two(old.shape)
    typed = functools.partial(quantized_type, format, dtype=old.dtype, scale_dtype=old.dtype)
    if kind is Kind.CONV1D:
        return Choice(typed(swapped, axis=-2))
    if old.ndim == 3 and _is_inputs_first(name, model):
        return Choice(typed(swapped), is_transposed=True)
    return Choice(typed(old.shape))


def _is_inputs_first(stack: str, model: Model) -> bool:
    """Says whether a stack of experts is [E, K, N], by its layer's shapes or else by the model's type."""
    beside = [model.entries[name] for name in layers.stacks_beside(stack) if name in model.entries]
    shown = layers.are_inputs_first(*(entry.type.shape for entry in beside if not entry.is_quantized))
    is_known = "experts" in stack and layers.stores_inputs_first(layers.model_type(model.config))
    return is_known if shown is None else shown


def with_types(chosen: dict[str, Choice], model: Model) -> Model:
    """Returns the model with the types that its tensors will have."""
    changed = {
        name: model.entries[name]._replace(type=type, has_one_scale=type.format is Format.NVFP4 and type.ndim == 2)
        for name, (type, _) in chosen.items()
    }
    return model._replace(entries={**model.entries, **changed})


def _is_private(model: Model) -> bool:
    return bool(model.earlier(conventions.PRIVATE))


def _matching(names: list[str], patterns: Sequence[str], option: str, kind: str) -> set[str]:
    matching: set[str] = set()
    for pattern in patterns:
        if not (matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
            raise ValueError(f"{option} {pattern!r} matches no {kind}; it must match a whole name, as '*.mlp.*' does")
        matching.update(matches)
    return matching
