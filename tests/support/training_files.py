"""What training frameworks leave in a folder."""

import argparse
import warnings

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

MODEL = {"w": torch.arange(6.0).reshape(2, 3)}


def write(folder, names, content=MODEL):
    for name in names:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return folder / names[0]


def save_dcp(folder, state):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=folder)


def megatron(tensor=1, pipeline=1):
    return MODEL | {
        "args": argparse.Namespace(tensor_model_parallel_size=tensor, pipeline_model_parallel_size=pipeline)
    }
