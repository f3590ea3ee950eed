"""Reads a model's JSON files, with errors that name the file and the key."""

import dataclasses
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self


@dataclasses.dataclass(frozen=True)
class Settings:
    """`Settings` holds the keys of a JSON object, such as config.json, and checks each as it is asked for."""

    values: Mapping[str, Any]
    origin: str = "the config"

    def __post_init__(self) -> None:
        if not isinstance(self.values, Mapping):
            raise ValueError(f"{self.origin} must be a JSON object, not {self.values!r}")

    @classmethod
    def read(cls, path: Path) -> Self:
        """Reads a file. One that does not exist has no keys."""
        try:
            return cls(json.loads(path.read_bytes()) if path.exists() else {}, path.name)
        except (json.JSONDecodeError, UnicodeError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error

    def with_defaults(self, **defaults: Any) -> Self:
        """Fills in the keys that are absent. A key that is null stays so."""
        return dataclasses.replace(self, values={**defaults, **self.values})

    def section(self, key: str) -> "Settings":
        return Settings(self.get(key, {}), f"{self.origin}'s {key}")

    def get(self, key: str, default: Any = None) -> Any:
        """Returns a value unchecked, or `default` if it is absent or null."""
        return default if self.values.get(key) is None else self.values[key]

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31 - 1) -> int:
        if type(value := self.get(key, default)) is not int or not least <= value <= most:
            self.refuse(key, f"it must be an integer from {least} to {most}")
        return value

    def optional_integer(self, key: str) -> int | None:
        return None if self.get(key) is None else self.integer(key)

    def integers(self, key: str) -> tuple[int, ...]:
        """Returns a list of integers. One integer counts as a list, and null as an empty one."""
        values = value if isinstance(value := self.get(key, []), list) else [value]
        if any(type(each) is not int for each in values):
            self.refuse(key, "it must be an integer or a list of them")
        return tuple(values)

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "it must be a positive number")
        return float(value)

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (False, True), default))

    def choice(self, key: str, supported: Collection[Any], default: Any = None) -> Any:
        if (value := self.get(key, default)) not in tuple(supported):
            self.refuse(key, f"it must be {' or '.join(map(json.dumps, supported))}")
        return value

    def require(self, **values: Any) -> None:
        """Refuses each of these keys that is set to another value, since the model would not apply it."""
        for key, value in values.items():
            self.choice(key, [value], value)

    def windows(self, slides: list[bool]) -> list[int | None]:
        """Returns how many keys a query sees in each layer. `slides` says which have a window if no key lists them."""
        kinds = self.get("layer_types", ["sliding_attention" if each else "full_attention" for each in slides])
        is_known = isinstance(kinds, list) and all(kind in ("sliding_attention", "full_attention") for kind in kinds)
        if not is_known or len(kinds) != len(slides):
            self.refuse(
                "layer_types", f'each of the {len(slides)} layers needs "sliding_attention" or "full_attention"'
            )
        return [self.integer("sliding_window") if kind == "sliding_attention" else None for kind in kinds]

    @property
    def layers(self) -> range:
        return range(self.integer("num_hidden_layers"))

    @property
    def hidden_size(self) -> int:
        return self.integer("hidden_size")

    @property
    def head_dim(self) -> int:
        return self.integer("head_dim", self.hidden_size // self.integer("num_attention_heads"))

    def refuse(self, key: str, reason: str) -> NoReturn:
        found = f"{key}={json.dumps(self.values[key], default=repr)}" if key in self.values else f"no {key}"
        raise ValueError(f"{self.origin} has {found}, but {reason}")
