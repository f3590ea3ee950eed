"""Names modules in a config so that the names still match once a loader has renamed the modules.

transformers adds and drops wrappers such as `model` and `language_model`, renames whole towers, and fuses experts, and
only then matches. A pattern therefore uses as few parts of a name as tell its module from the others.
"""

import re
from collections.abc import Collection, Iterable

from jax_blockscale.checkpoints.layouts import layers

Parts = tuple[str, ...]

EXPERTS = r"re:(.*\.)?experts\.\d+\."
_WRAPPERS = {"model", "language_model", "text_model", "vision_model"}
# transformers gives the layers of ViT and its relatives the names of Llama's, and Mixtral's and Phi's too.
_RENAMED = {
    r"attention\.query$": "q_proj",
    r"attention\.key$": "k_proj",
    r"attention\.value$": "v_proj",
    r"attention\.output\.dense$": "attention.o_proj",
    r"intermediate\.dense$": "mlp.fc1",
    r"(?<!attention\.)output\.dense$": "mlp.fc2",
    r"block_sparse_moe": "mlp",
    r"block_sparse_moe\.gate$": "mlp.router",
}


def ignoring(plain: Collection[str], quantized: Collection[str]) -> list[str]:
    """Returns compressed-tensors' `ignore`: the exact names, which vLLM renames itself, and then patterns."""
    others, patterns = _Others(quantized), set()
    has_plain_towers = not any(map(layers.is_in_tower, quantized))
    for module in plain:
        if has_plain_towers and layers.is_in_tower(module):
            patterns.add(f"({layers.TOWER})")
        else:
            patterns.update(others.pattern_for(others.first_branch(parts)) for parts in _spellings(module))
    return [*sorted(plain), *(rf"re:(.*\.)?{pattern}(\.|$)" for pattern in sorted(patterns))]


def targeting(modules: Collection[str], rest: Collection[str]) -> list[str]:
    """Returns compressed-tensors' `targets` for `modules` and none of the `rest`."""
    if not modules:
        return []
    # transformers finds the experts' group by that word in a pattern.
    if any(map(layers.experts_of, modules)) and not any(map(layers.experts_of, rest)):
        return [EXPERTS, *targeting([module for module in modules if not layers.experts_of(module)], rest)]
    others = _Others(rest)
    patterns = {others.pattern_for(parts) for module in modules for parts in _spellings(module)}
    return [*sorted(modules), *(rf"re:(.*\.)?{pattern}$" for pattern in sorted(patterns))]


def not_converting(plain: Collection[str], quantized: Collection[str]) -> list[str]:
    """Returns `modules_to_not_convert`, whose names loaders rename themselves.

    vLLM wants each module. transformers also needs what holds them, since it replaces a layer's experts as one.
    """
    others = _Others(quantized)
    return sorted({*plain, *(".".join(others.first_branch(tuple(module.split(".")))) for module in plain)})


def _spellings(module: str) -> set[Parts]:
    """Returns the dotted parts of a module's name, both as it is and as transformers may rename it."""
    names = (module, *(re.sub(old, new, module) for old, new in _RENAMED.items()))
    return {tuple(name.split(".")) for name in names}


class _Others:
    """`_Others` holds the modules that a pattern must not match."""

    def __init__(self, modules: Iterable[str]) -> None:
        self._starts: set[Parts] = set()
        self._runs: dict[Parts, set[str]] = {}  # each run of parts in a name, and the landmarks before it
        for parts in (parts for module in modules for parts in _spellings(module)):
            for stop in range(1, len(parts) + 1):
                self._starts.add(parts[:stop])
                for start in range(stop):
                    self._runs.setdefault(parts[start:stop], set()).update(_landmarks(parts[:start]))

    def first_branch(self, parts: Parts) -> Parts:
        """Returns the shortest start of a name under which none of these modules lies."""
        starts = (parts[:stop] for stop in range(1, len(parts)) if parts[stop - 1] not in _WRAPPERS)
        return next((start for start in starts if start not in self._starts), parts)

    def pattern_for(self, parts: Parts) -> str:
        """Returns a regular expression for the shortest end of a name that none of these modules has."""
        for start in reversed(range(len(parts))):
            end = re.escape(".".join(parts[start:]))
            if parts[start:] not in self._runs:
                return end
            # A pattern must not cross a wrapper, since a loader may put parts in or take them out there.
            landmarks = [each for each in _landmarks(parts[:start]) if each not in self._runs[parts[start:]]]
            if landmarks and parts[start - 1] in _WRAPPERS:
                return rf"{re.escape(landmarks[0])}\.(.*\.)?{end}"
        return f"^{re.escape('.'.join(parts))}"


def _landmarks(parts: Parts) -> list[str]:
    """Returns the outermost parts of a name, which say what tower or model it lies in."""
    return [part for part in parts[:2] if part != "model"]
