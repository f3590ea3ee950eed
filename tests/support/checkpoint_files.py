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
_DTYPES = {"U8": np.uint8, "I32": np.int32, "I64": np.int64, "F16": np.float16, "F32": np.float32}
_DTYPES |= {"BF16": BF16, "F8_E4M3": E4M3}
INTEGER_LAYOUTS = ("awq", "gptq", "gptq_v2", "compressed-tensors")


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


def rewrite_as_integers(folder, layout, is_chosen=lambda name: name.endswith("_proj.weight"), **options):
    """Quantizes a plain model's chosen weights in its folder, as `integer_weight` does, and returns their values."""
    tensors, values, rng = read(folder), {}, np.random.default_rng(0)
    for name in sorted(filter(is_chosen, tensors)):
        stored, scheme, values[name] = integer_weight(rng, tensors.pop(name), layout, **options)
        tensors |= {name.removesuffix("weight") + leaf: tensor for leaf, tensor in stored.items()}
    write(folder, tensors, scheme, **config(folder))
    return values


def integer_weight(rng, x, layout, bits=4, group_size=32, symmetric=False, desc_act=False, scale_dtype=np.float16):
    """Rounds `[..., N, K]` to integers in one of `INTEGER_LAYOUTS`. A `group_size` of -1 stands for whole channels.

    It returns the tensors by the last parts of their names, the `quantization_config`, and the float64 values.
    """
    x, half, size = np.asarray(x, np.float64), 2 ** (bits - 1), x.shape[-1] if group_size == -1 else group_size
    g_idx = np.broadcast_to(np.arange(x.shape[-1], dtype=np.int32) // size, x[..., 0, :].shape)
    g_idx = rng.permuted(g_idx, axis=-1) if desc_act else g_idx
    by_input = np.broadcast_to(g_idx[..., None, :], x.shape)
    amax = np.stack([np.abs(x * (by_input == group)).max(-1) for group in range(g_idx.max() + 1)], -1)
    scales = (np.maximum(amax, 2.0**-10) / (half - 1)).astype(scale_dtype)
    zeros = np.full(scales.shape, half) if symmetric else half + rng.integers(-2, 3, scales.shape)
    scale, zero = (np.take_along_axis(each.astype(np.float64), by_input, -1) for each in (scales, zeros))
    codes = np.clip(np.rint(x / scale) + zero, 0, 2 * half - 1)

    if layout == "compressed-tensors":
        stored = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": np.array(x.shape)}
        stored |= {} if symmetric else {"weight_zero_point": words(zeros.mT, bits).mT}
        stored |= {"weight_g_idx": g_idx} if desc_act else {}
        weights = {"type": "int", "num_bits": bits, "symmetric": symmetric, "actorder": "group" if desc_act else None}
        weights |= {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        scheme = {"quant_method": layout, "format": "pack-quantized", "config_groups": groups, "ignore": ["lm_head"]}
    elif layout == "awq":
        columns = np.arange(x.shape[-2]).reshape(-1, 4, 2).mT.ravel()  # each word has its even columns first
        stored = {"qweight": words(codes.mT[..., columns], bits), "qzeros": words(zeros.mT[..., columns], bits)}
        stored |= {"scales": scales.mT}
        scheme = {"quant_method": "awq", "bits": bits, "group_size": group_size, "zero_point": True, "version": "gemm"}
    else:
        stored = {"qweight": words(codes, bits).mT, "qzeros": words(zeros.mT - (layout == "gptq"), bits)}
        stored |= {"scales": scales.mT, "g_idx": g_idx}
        scheme = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "checkpoint_format": layout}
        scheme |= {"sym": symmetric, "desc_act": desc_act}
    return stored, scheme, (codes - zero) * scale


def words(codes, bits):
    """Packs unsigned codes along their last axis into int32 words, lowest bits first."""
    stream = (np.asarray(codes, np.uint8)[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    stream = np.pad(stream, [(0, 0)] * (codes.ndim - 1) + [(0, -stream.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(np.int32)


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
