"""The pages' links, commands and reference are true. test_examples.py and test_demo.py run their Python."""

import dataclasses
import enum
import inspect
import re
import shlex
from collections.abc import Mapping

import pytest

import jax_blockscale as jbs
from jax_blockscale.cli.arguments import parse
from support import doc_pages
from support.doc_pages import PAGES
from support.paths import ROOT

MODULES = {
    "": "jax_blockscale",
    "nnx.": "jax_blockscale.nnx",
    "linen.": "jax_blockscale.linen",
    "models.": "jax_blockscale.models",
}
MADE_BY_FUNCTIONS = (jbs.QuantizedArray, jbs.KVCache, jbs.KVPool)
# docs/api.md leaves out these members, which JAX and Flax define or call.
HOOKS = {
    "KVCache": {"tree_flatten_with_keys", "tree_unflatten"},
    "KVPool": {"tree_flatten_with_keys", "tree_unflatten"},
    "QuantizedArray": {"tree_flatten", "tree_flatten_with_keys", "tree_unflatten"},
    "QuantizedParam": {"replace", "set_value"},
    "Dense": {"name", "parent", "scope"},
}


def prose(text):
    return doc_pages.FENCED.sub("", text)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Returns the page's relative links, each as a path and an anchor."""
    targets = re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", prose(PAGES[page]))
    return [(((ROOT / page).parent / path).resolve() if path else ROOT / page, anchor) for path, anchor in targets]


def test_links_lead_somewhere():
    broken = [
        f"{page}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_source_files_that_the_pages_name_exist():
    """A page may give only the end of a path, as far as it needs."""
    folders = ("jax_blockscale", "cc", "tests", "benchmarks", "examples", "tools")
    files = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    named = {name for text in PAGES.values() for name in re.findall(r"`([\w/]+\.(?:py|cuh|cc|h))`", prose(text))}
    assert "ops/matmul/api.py" in named
    assert {name for name in named if not any(file.endswith(f"/{name}") for file in files)} <= {"cuda.h"}  # NVIDIA's


def test_the_readme_leads_to_every_page():
    manual = {ROOT / page for page in PAGES if page.startswith("docs/") and "/benchmarks/" not in page}
    assert manual <= {path for path, _ in links("README.md")}


def test_no_example_hides_from_the_tests_under_another_label():
    labels = {language for text in PAGES.values() for language, _ in doc_pages.FENCED.findall(text)}
    assert labels <= {"python", "pycon", "sh", "text"}


def shell_commands(program):
    scripts = (script.replace("\\\n", " ") for page in PAGES for script in doc_pages.blocks(page, "sh"))
    lines = (shlex.split(line, comments=True) for script in scripts for line in script.splitlines())
    return [words[1:] for words in lines if words[:1] == [program]]


@pytest.mark.parametrize("arguments", shell_commands("jax-blockscale"), ids=" ".join)
def test_commands_parse(arguments):
    assert parse(arguments)["run"].__module__ == f"jax_blockscale.cli.{arguments[0]}"


def test_make_has_the_targets_that_the_pages_name():
    named = {target for text in PAGES.values() for target in re.findall(r"`make ([\w-]+)", text)}
    named |= {arguments[0] for arguments in shell_commands("make")}
    assert {"demo", "test"} <= named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_the_table_of_formats_is_whole():
    table = PAGES["docs/formats.md"].partition("| Name |")[2].partition("\n\n")[0]
    names = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", table, re.MULTILINE)))
    assert sorted(names) == sorted(name.lower() for name in jbs.Format.__members__)


def shown(default):
    """Returns a default as docs/api.md shows it. The reprs of JAX's and Flax's objects change between versions."""
    if isinstance(default, type) or getattr(default, "__module__", "").startswith("jax_blockscale"):
        return default.__name__
    if isinstance(default, Mapping):
        return repr(dict(default))
    return "..." if callable(default) else repr(default)


class Verbatim(str):
    __repr__ = str.__str__


def written(parameters):
    """Returns a parameter list as docs/api.md writes it, without `self` or annotations."""
    bare = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else Verbatim(shown(each.default))
        )
        for each in parameters
        if each.name != "self"
    ]
    return str(inspect.Signature(bare))


def signature(function):
    return written(inspect.signature(function).parameters.values())


def constructor(cls):
    if cls in MADE_BY_FUNCTIONS or cls.__name__ == "Model":
        return ""
    if issubclass(cls, enum.Enum):
        return "(name)"
    if dataclasses.is_dataclass(cls.__base__):  # a Linen layer, whose other fields vary with Flax
        own = [name for name in inspect.get_annotations(cls) if name not in HOOKS[cls.__name__]]
        return "(..., " + written(map(inspect.signature(cls.__init__).parameters.get, own))[1:]
    return signature(cls if issubclass(cls, tuple) else cls.__init__)


def entries(name, public):
    """Yields the entries that docs/api.md must have for a function, or for a class and its members."""
    if not isinstance(public, type):
        yield name + signature(public)
        return
    yield name + (arguments := constructor(public))
    covered = HOOKS.get(public.__name__, set()) | set(re.findall(r"[( ](\w+)", arguments))
    members = dir(public) if public in MADE_BY_FUNCTIONS else vars(public)  # the others inherit Flax's or Python's
    for member in {*members, *inspect.get_annotations(public)} - covered:
        if member == "__call__" or not member.startswith("_"):
            value = getattr(public, member, None)
            yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


@pytest.mark.parametrize(("prefix", "module"), MODULES.items(), ids=MODULES.values())
def test_the_reference_has_every_public_name_with_its_signature(prefix, module):
    module = doc_pages.imported(module)
    public = [entry for name in module.__all__ for entry in entries(prefix + name, getattr(module, name))]
    heads = re.findall(r"^- ((?:`[^`]+`,?\s*)+):\n  \S", PAGES["docs/api.md"], re.MULTILINE)
    listed = [" ".join(entry.split()) for head in heads for entry in re.findall(r"`([^`]+)`", head)]
    assert sorted(entry for entry in listed if re.match(r"nnx\.|linen\.|models\.|", entry)[0] == prefix) == sorted(
        public
    )
