"""Damages a file's bytes, or one value of a JSON document, at random from a seed."""

import json

_DEEP = "a very deep nest goes here"
ODD_NUMBERS = [0, 1, 2, 3, 16, 33, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**62, 2**63, 2**64 - 1]
ODD_VALUES = [*ODD_NUMBERS, -1, -2, -(2**63), 10**30, 0.5, 32.0, float("nan"), float("inf"), True, False, None]
ODD_VALUES += ["", ".", "x", "32", "\0", "\ud800", "a" * 5000, "re:(", "re:a{99999999999999999999}", _DEEP]
ODD_VALUES += [[], [[]], [0], [None], [1] * 70, [0, 2**62, 2**62], [2**40, 0], {}, {"x": {}}, {"x": 1}]


def _one(rng, options):
    return options[rng.integers(len(options))]


def mutate_bytes(rng, contents, header=None):
    """Returns `contents` truncated anywhere, extended, or changed within its first `header` bytes."""
    at = int(rng.integers(header or len(contents)))
    width = _one(rng, [4, 8])
    number = (_one(rng, ODD_NUMBERS) % 256**width).to_bytes(width, "little")
    flipped = contents[:at] + bytes([contents[at] ^ 1 << int(rng.integers(8))]) + contents[at + 1 :]
    overwritten = contents[:at] + number[: (header or len(contents)) - at]
    overwritten += contents[len(overwritten) :]
    others = [contents[:at], contents[: rng.integers(len(contents))], contents + number]
    return _one(rng, [flipped, flipped, flipped, overwritten, overwritten, *others])


def mutate_json(rng, text, within=()):
    """Returns `text` with one value removed or replaced, most often a value under one of the keys `within`."""
    root = [json.loads(text)]
    places = list(_places(root))
    favoured = [place for parent, key in places if key in within for place in _places(parent[key])]
    parent, key = _one(rng, favoured if favoured and rng.random() < 0.8 else places)
    old, (other_parent, other_key) = parent[key], _one(rng, places)
    near = [old + 1, old - 1, 2 * old, -old] if type(old) is int else [[old], str(old)]
    near += [old[::-1], old[1:], old + old[:1]] if isinstance(old, list | str) else []
    choice = rng.random()
    if choice < 0.15 and parent is not root:
        del parent[key]
    else:
        new = other_parent[other_key] if choice < 0.25 else _one(rng, near if choice < 0.45 else ODD_VALUES)
        parent[key] = json.loads(json.dumps(new))
    depth = _one(rng, [200, 900, 100_000])
    return json.dumps(root[0]).replace(f'"{_DEEP}"', "[" * depth + "]" * depth)


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _places(node[key])
