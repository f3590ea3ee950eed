"""This module finds the device headers that the kernels' source includes."""

import pathlib


def headers_folder() -> pathlib.Path:
    """Returns the folder of headers: in the wheel, or in the checkout that this file is in."""
    here = pathlib.Path(__file__).resolve().parent
    return here / "kernels" if (here / "kernels").is_dir() else here.parents[2] / "cc" / "kernels"
