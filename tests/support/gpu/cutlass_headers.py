"""Reads NVIDIA's own definitions from CUTLASS's headers, to compare ours with."""

import importlib.metadata
import re

import numpy as np

INCLUDE = "cutlass_library/source/include"


def header(path):
    return importlib.metadata.distribution("nvidia-cutlass").locate_file(f"{INCLUDE}/{path}").read_text()


def layout(text, after, name):
    """Returns the first layout called `name` that follows `after` in `text`, as indices by `[thread, value]`."""
    definition = re.search(rf"using {name}\s*= Layout<(Shape.*?)(Stride.*?);", text[text.index(after) :], re.DOTALL)
    shape, strides = ([int(n) for n in re.findall(r"_(\d+)", re.sub("//.*", "", part))] for part in definition.groups())
    indices = np.tensordot(strides, np.indices(shape), 1)
    return indices.reshape(32, -1, order="F")
