"""Writes sample.pt, a small training checkpoint with the usual awkward parts. It needs torch."""

import argparse
from pathlib import Path

import torch

torch.manual_seed(0)
embedding = torch.randn(256, 32)
model = {"embed.weight": embedding}
for layer in range(4):
    model[f"layers.{layer}.attention.weight"] = torch.randn(32, 32)
    model[f"layers.{layer}.mlp.weight"] = torch.randn(32, 64).T  # column-major
model["head.weight"] = embedding  # tied

# torch.load refuses the Namespace by default, since unpickling an object can run code.
checkpoint = {"model": model, "rng_state": torch.arange(16, dtype=torch.uint8), "args": argparse.Namespace(lr=3e-4)}
torch.save(checkpoint, Path(__file__).with_name("sample.pt"))
