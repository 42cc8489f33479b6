"""Nested objects such as people give to `torch.save`, and a strict comparison of two."""

import datetime
import pathlib
import random
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import torch

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool, torch.complex64, torch.float8_e5m2)
_FOR_WEIGHTS_ONLY = (
    None, True, 0, -7, 2**70, 0.1, float("inf"), "", "größe", "x" * 2000, b"\xff\0", b"\1" * 3000, 1 + 2j, (),
    bytearray(b"ab"), {1, "a", (2, 3)}, torch.Size([2, 3]), torch.device("cpu"), torch.device("cuda", 1),
    torch.bfloat16, Counter({30: 1, 80: 2}), list(range(100)),
)  # fmt: skip
_OTHERS = (
    b"", frozenset({1, 2}), range(1, 9, 2), slice(1, None), pathlib.Path("/a/b"), pathlib.PureWindowsPath("C:/a"),
    datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), datetime.date(2021, 2, 3), datetime.timedelta(1, 2),
    np.float32(0.1), np.int64(3), np.bool_(True), np.str_("é"), np.dtype("int16"), np.array(["cat", "dög"]),
    np.arange(6.0).reshape(2, 3), np.asfortranarray(np.arange(6, dtype="uint32").reshape(2, 3)), np.zeros((0, 2)),
)  # fmt: skip


def random_object(seed, *, weights_only):
    """With shared containers, tied tensors, views and cycles."""
    rng, generator, made, tensors = random.Random(seed), torch.Generator().manual_seed(seed), [], []
    values = _FOR_WEIGHTS_ONLY if weights_only else _FOR_WEIGHTS_ONLY + _OTHERS
    kinds = [dict, OrderedDict, list, tuple] + ([] if weights_only else [defaultdict, deque])

    def tensor():
        if tensors and rng.random() < 0.3:
            old = rng.choice(tensors)
            return rng.choice([old, old.detach(), old.detach().t(), old.detach()[1:] if old.ndim else old])
        shape = [rng.randrange(4) for _ in range(rng.randrange(3))]
        new = (4 * torch.rand(shape, generator=generator)).to(rng.choice(_DTYPES))
        if new.is_floating_point() and new.itemsize > 1:
            new = rng.choice([new, torch.nn.Parameter(new, rng.random() < 0.5), new.clone().requires_grad_()])
        tensors.append(new)
        return new

    def child(depth):
        draw = rng.random()
        if draw < 0.1 and made:
            return rng.choice(made)
        if draw < 0.45 and depth < 4:
            return container(depth + 1)
        return tensor() if draw < 0.75 else rng.choice(values)

    def container(depth):
        kind, count = rng.choice(kinds), rng.randrange(5)
        if kind is tuple:
            made.append(tuple(child(depth) for _ in range(count)))
            return made[-1]
        new = defaultdict(list) if kind is defaultdict else kind()
        if not weights_only:  # whose unpickler lacks what a cycle through a tuple needs
            made.append(new)
        if isinstance(new, dict):
            new.update((key, child(depth)) for key in rng.sample(["a", "b.c", "weight", 0, 7, (1, "x"), None], count))
        else:
            new.extend([child(depth) for _ in range(count)])
        made.append(new)
        return new

    return container(0)


def _bytes(tensor):
    return (
        tensor.detach().contiguous().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()
    )


def assert_same(found, expected, seen=None):
    """In types, order, values and what is one object. Addresses must be equal where those of `expected` are."""
    seen = {} if seen is None else seen
    assert type(found) is type(expected)
    if isinstance(expected, dict | list | deque | torch.Tensor | np.ndarray):
        if id(expected) in seen:
            assert found is seen[id(expected)]
            return
        seen[id(expected)] = found
    if isinstance(expected, torch.Tensor):
        for name in ("dtype", "shape", "requires_grad"):
            assert getattr(found, name) == getattr(expected, name)
        assert _bytes(found) == _bytes(expected)
        assert vars(found) == vars(expected)
        if expected.numel():
            tie = expected.data_ptr(), expected.shape, expected.stride()
            assert seen.setdefault(tie, found.data_ptr()) == found.data_ptr()
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.flags.writeable
    elif isinstance(expected, dict):
        assert [(type(key), key) for key in found] == [(type(key), key) for key in expected]
        assert getattr(found, "default_factory", None) is getattr(expected, "default_factory", None)
        assert getattr(found, "_metadata", None) == getattr(expected, "_metadata", None)
        for key in expected:
            assert_same(found[key], expected[key], seen)
    elif isinstance(expected, list | tuple | deque):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, seen)
    else:
        assert found == expected


class Training:
    """A small model with tied weights, and all that a run must save to go on exactly."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2), torch.nn.Linear(8, 8)]
        self.model = torch.nn.Sequential(*layers)
        self.model[3].weight = self.model[0].weight
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5], 0.5)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.parts = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "scaler")}

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.scaler.scale(self.model(torch.randn(4, 8)).sin().sum()).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
        return self

    def state(self):
        return {name: part.state_dict() for name, part in self.parts.items()} | {"rng": torch.get_rng_state()}

    def restore(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])
        torch.set_rng_state(state["rng"])
        return self
