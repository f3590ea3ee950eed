"""Runs the `jax-blockscale` command in this process."""

import re

import pytest

from jax_blockscale.cli.main import main


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        """Gives the rows of its output, or if it is to fail, its error."""
        try:
            assert main([str(argument) for argument in arguments]) == code
        except SystemExit as exit:
            assert exit.code == code  # noqa: PT017
        out, err = capsys.readouterr()
        assert code != 1 or (err.startswith("jax-blockscale: error: ") and err.count("\n") == 1)
        return err if code else {cells[0]: cells[1:] for line in out.splitlines() if (cells := re.split("  +", line))}

    return run
