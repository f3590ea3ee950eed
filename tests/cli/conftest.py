"""The `run` fixture runs the `jax-blockscale` command in this process."""

import re

import pytest

from jax_blockscale.cli.main import main


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        """Returns the output's rows by their first cell, or the error message if `code` says that it must fail."""
        try:
            assert main([str(argument) for argument in arguments]) == code
        except SystemExit as exit:
            assert exit.code == code  # noqa: PT017
        out, err = capsys.readouterr()
        assert code != 1 or (err.startswith("jax-blockscale: error: ") and err.count("\n") == 1)
        return err if code else {cells[0]: cells[1:] for line in out.splitlines() if (cells := re.split("  +", line))}

    return run
