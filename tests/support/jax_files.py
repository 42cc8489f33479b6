"""Files as Flax and Orbax write them, made with msgpack and tensorstore, on which those two are built."""

import json
from pathlib import Path

import msgpack
import numpy as np
import tensorstore

ZSTD_2 = {"id": "zstd", "level": 1}
ZSTD_3 = {"name": "zstd", "configuration": {"level": 3}}
_CONTEXT = tensorstore.Context({"file_io_sync": False})


def flax_extension(value):
    if isinstance(value, complex):
        return msgpack.ExtType(2, msgpack.packb([value.real, value.imag]))
    if isinstance(value, tuple):  # only Orbax's aggregate file has these
        return msgpack.ExtType(4, flax_bytes(list(value)))
    code = 3 if isinstance(value, np.generic) else 1
    return msgpack.ExtType(code, msgpack.packb([value.shape, value.dtype.name, value.tobytes()]))


def flax_bytes(tree):
    return msgpack.packb(tree, default=flax_extension, strict_types=True)


def flax_chunked(array, length):
    """How Flax spells an array of over 1 GiB, with chunks of this many elements."""
    flat = array.ravel()
    chunks = {str(number): flat[start : start + length] for number, start in enumerate(range(0, flat.size, length))}
    shape = {str(axis): size for axis, size in enumerate(array.shape)}
    return {"__msgpack_chunked_array__": True, "shape": shape, "chunks": chunks}


def write_flax(folder: Path, arrays: dict[str, np.ndarray]) -> Path:
    large = {name: flax_chunked(each, 2**30 // each.itemsize) for name, each in arrays.items() if each.nbytes > 2**30}
    path = folder / "flax_model.msgpack"
    path.write_bytes(flax_bytes(arrays | large))
    return path


def _zarr_metadata(array, chunk, *, zarr3, compress, inner=None):
    if not zarr3:
        is_numpy = array.dtype.type.__module__ == "numpy"
        dtype = array.dtype.str if is_numpy else array.dtype.name
        return {"shape": array.shape, "chunks": chunk, "dtype": dtype, "compressor": ZSTD_2 if compress else None}
    sharding = {"chunk_shape": inner or chunk, "codecs": [{"name": "bytes"}, *[ZSTD_3] * compress]}
    return {
        "shape": array.shape,
        "data_type": array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }


def write_zarr(store, name, array, *, chunk=None, keeps_zeros=True, zarr3=False, compress=True, inner=None, **metadata):
    chunk = chunk or [max(1, length) for length in array.shape]
    spec = {
        "driver": "zarr3" if zarr3 else "zarr",
        "metadata": _zarr_metadata(array, chunk, zarr3=zarr3, compress=compress, inner=inner) | metadata,
        "store_data_equal_to_fill_value": keeps_zeros,
    }
    tensorstore.open(spec, kvstore=store / f"{name}/", create=True).result().write(array).result()


def _leaves(node, keys=()):
    if isinstance(node, dict | list) and node:
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, (*keys, key))
    else:
        yield keys, node


def _value_type(leaf):
    kinds = {dict: "Dict", list: "List", type(None): "None", str: "string", np.ndarray: "np.ndarray"}
    return kinds.get(type(leaf), "scalar")


def orbax_store(folder, *, ocdbt, **config):
    base = {"driver": "file", "path": f"{folder}/"}
    spec = {"driver": "ocdbt", "base": base, "config": config} if ocdbt else base
    return tensorstore.KvStore.open(spec, context=_CONTEXT).result()


def save_tree(folder, tree, *, ocdbt=True, chunks=None, node_bytes=10**8, keeps_zeros=True, zarr3=False, **options):
    """As a PyTreeCheckpointer does. `chunks` has, by name, the shape that each device would hold."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": node_bytes}
    store = orbax_store(folder / "ocdbt.process_0" if ocdbt else folder, ocdbt=ocdbt, **config)
    entries, strings = {}, {}
    for keys, leaf in _leaves(tree):
        name, kind = ".".join(map(str, keys)), _value_type(leaf)
        entries[str(tuple(map(str, keys)))] = {
            "key_metadata": [{"key": str(key), "key_type": 1 if isinstance(key, int) else 2} for key in keys],
            "value_metadata": {"value_type": kind, "skip_deserialize": kind in ("Dict", "List", "None")},
        }
        if kind == "string":
            strings[name] = leaf
        elif kind in ("np.ndarray", "scalar"):
            chunk = (chunks or {}).get(name)
            write_zarr(store, name, np.asarray(leaf), chunk=chunk, keeps_zeros=keeps_zeros, zarr3=zarr3, **options)
    if ocdbt:  # the processes' databases are merged into one, which refers to their data files
        with tensorstore.Transaction(atomic=True) as transaction:
            merged = orbax_store(folder, ocdbt=True, **config).with_transaction(transaction)
            store.experimental_copy_range_to(merged).result()
    if strings:
        (folder / "_strings.json").write_text(json.dumps(strings))
    record = {"tree_metadata": entries, "use_ocdbt": ocdbt, "use_zarr3": zarr3}
    if keeps_zeros:
        record["store_array_data_equal_to_fill_value"] = True
    (folder / "_METADATA").write_text(json.dumps(record))
    return folder


def write_orbax(folder: Path, arrays: dict[str, np.ndarray]) -> Path:
    """With the library's defaults: OCDBT, zarr 2 and zstd."""
    return save_tree(folder / "orbax", arrays)


def write_orbax_uncompressed(folder: Path, arrays: dict[str, np.ndarray]) -> Path:
    return save_tree(folder / "orbax", arrays, compress=False)


def write_orbax_files(folder: Path, arrays: dict[str, np.ndarray]) -> Path:
    """Zarr 3, with a file for each chunk."""
    return save_tree(folder / "orbax", arrays, ocdbt=False, zarr3=True)
