"""The tar container of PyTorch's first releases.

`storages` has a count, then for each storage a pickle of (key, device, class), a 64-bit length and
the data, then a list of views. `tensors` has a count, then for each tensor a pickle of (key, storage
key, class), its rank, and 64-bit lengths, strides and offset. `pickle` refers to both by key.
"""

from __future__ import annotations

import struct
from typing import Any

from tensorsmith.base import limits
from tensorsmith.formats.base import as_count
from tensorsmith.formats.names import TORCH_TAR
from tensorsmith.formats.pytorch.containers import Saved
from tensorsmith.formats.pytorch.records import Global, Record
from tensorsmith.formats.pytorch.storages import StorageView, TorchStorage, storage_dtype
from tensorsmith.formats.pytorch.unpickle import unpickle
from tensorsmith.storage.base import Storage
from tensorsmith.storage.tar import Tar


def _storages(member: Storage, steps: limits.Budget) -> dict[int, StorageView]:
    found: dict[int, StorageView] = {}
    count, position, _ = unpickle(member, 0, steps)
    for _number in range(count):
        (key, _device, class_name), position, _ = unpickle(member, position, steps)
        size = int.from_bytes(member.read(position, 8), "little")
        storage = TorchStorage(str(key), class_name, storage_dtype(class_name, member.path), size)
        storage.data = member.window(position + 8, storage.nbytes)
        found[key] = StorageView(storage, storage.dtype, 0, storage.size)
        position += 8 + storage.nbytes
    for key, root, offset, size in unpickle(member, position, steps).root:
        found[key] = StorageView(found[root].whole, found[root].dtype, as_count(offset), as_count(size))
    return found


def load_tar(file: Storage) -> Saved:
    steps = limits.Budget(limits.STEPS, file.path)
    storages_member, tensors_member, pickle_member = map(Tar(file, steps).open, TORCH_TAR)
    storages = _storages(storages_member, steps)
    objects: dict[int, Any] = dict(storages)
    count, position, _ = unpickle(tensors_member, 0, steps)
    for _number in range(count):
        (key, storage, _class), position, _ = unpickle(tensors_member, position, steps)
        (rank,) = struct.unpack("<i4x", tensors_member.read(position, 8))
        *axes, offset = struct.unpack(f"<{2 * rank + 1}q", tensors_member.read(position + 8, 16 * rank + 8))
        shape, strides = (tuple(axes[:rank]), tuple(axes[rank:])) if rank else ((0,), (1,))  # there were no scalars
        objects[key] = Record(Global("torch._utils._rebuild_tensor"), (storages[storage], offset, shape, strides))
        position += 16 * rank + 16

    def resolve(identifier: Any) -> Any:
        return identifier[0] if isinstance(identifier, tuple) else objects[int(identifier)]  # a class and its source

    distinct = dict.fromkeys(view.whole for view in storages.values())
    return Saved(unpickle(pickle_member, 0, steps, resolve), list(distinct))
