"""This module writes Python values as the C++ expressions of generated kernel source."""

import dataclasses
from collections.abc import Iterable

from jax_blockscale.formats import Encoding, Spec


@dataclasses.dataclass(frozen=True)
class Object:
    """An `Object` is a C++ aggregate whose type is also needed on its own, as a template argument."""

    type: str
    members: str

    def __str__(self) -> str:
        return f"{self.type}{{{self.members}}}"


def as_tuple(objects: list[Object]) -> Object:
    return Object(f"Tuple<{', '.join(each.type for each in objects)}>", ", ".join(map(str, objects)))


def designated(**fields: int | str) -> str:
    """Returns a designated initialiser. The compiler refuses one whose names or order differ from its struct's."""
    values = (f".{name} = {value if isinstance(value, str) else int(value)}" for name, value in fields.items())
    return f"{{{', '.join(values)}}}"


def from_fields(config: object, names: Iterable[str]) -> str:
    """Returns the designated initialiser of a struct that has these attributes of `config`."""
    return designated(**{name: getattr(config, name) for name in names})


def encoding(element: Encoding) -> str:
    return f"Encoding{designated(**element.fields)}"


def rule(name: str) -> str:
    return f"Rule::k{name.capitalize()}"


def default_quantizing(spec: Spec) -> str:
    """Returns the template arguments for quantizing by a format's default rule.

    They are the element's encoding, the block size (zero for a whole row), the scale's type, and the rule.
    """
    return f"{encoding(spec.element)}, {spec.block or 0}, {spec.scale.value.name}, {rule(spec.scale.rules[0])}"
