"""Writes and reads checkpoints with the safetensors and gguf packages, as other tools do."""

import json
import shutil

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jax_blockscale as jbs
from jax_blockscale.checkpoints.files.stored import Stored
from support import paths
from support.oracles import oracle

FIXTURES = paths.FIXTURES / "checkpoints"
E4M3, E8M0, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16
_DTYPES = {"U8": np.uint8, "F32": np.float32, "BF16": BF16, "F8_E4M3": E4M3}


def write(folder, tensors, scheme=None, file="model.safetensors", metadata=None, **config):
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file({name: np.array(x, order="C") for name, x in tensors.items()}, folder / file, metadata)
    if scheme or config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": scheme, **config}))
    return folder


def write_shards(folder, tensors, count=2):
    """Writes the tensors round-robin in order of name, so that scales and their elements are in different shards."""
    index = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(index.values()):
        write(folder, {name: tensors[name] for name in index if index[name] == file}, file=file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def write_gguf(path, tensors, metadata=None, **options):
    """Writes a GGUF file. Each tensor is an array, or a pair of its blocks' bytes and the name of their GGML type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in (metadata or {}).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(key, value)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(folder):
    return {
        name: np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes())
    }


def config(folder):
    return json.loads((folder / "config.json").read_text())


def snapshot(folder):
    """Returns the bytes of each file under `folder`, by relative path."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copy(fixture, tmp_path):
    return shutil.copytree(FIXTURES / fixture, tmp_path / fixture)


def sharded_copy(source, folder):
    shutil.copy(source / "config.json", write_shards(folder, read(source), count=3))
    return folder


def edit_header(path, edit):
    """Rewrites a safetensors file after `edit` has changed its parsed header in place."""
    contents = path.read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    edit(header := json.loads(contents[8:end]))
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + contents[end:])


def random_codes(rng, format, shape):
    """Returns the packed bytes of random finite codes, and their values before scaling."""
    definition = oracle.FORMATS[format]
    codes = rng.choice(np.flatnonzero(np.isfinite(definition.values)), shape)
    return oracle.pack(codes, definition.bits), definition.values[codes]


def assert_refused(source, message, error=ValueError):
    """Checks that `load` raises from the headers alone, before it reads any tensor."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stored, "read", lambda tensor: pytest.fail(f"{tensor.name} was read first"))
        with pytest.raises(error, match=message):
            jbs.load(source)


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        if isinstance(tensor, jbs.QuantizedArray):
            oracle.assert_same_bytes(got[name], tensor)
        else:
            assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
            assert np.asarray(got[name]).tobytes() == np.asarray(tensor).tobytes(), name
