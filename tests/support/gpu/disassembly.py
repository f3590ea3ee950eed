"""Disassembles a cubin to SASS."""

import importlib.metadata
import subprocess
import tempfile


def disassemble(cubin):
    (tool,) = (path for path in importlib.metadata.files("nvidia-cuda-nvdisasm") if path.name == "nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tool.locate(), "--print-code", "--no-dataflow", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
