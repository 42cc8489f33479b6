"""Finding the step folder of a DeepSpeed checkpoint, and refusing the kinds that ZeRO alone didn't split."""

from __future__ import annotations

import json
import re

from tensorsmith.formats.base import Input
from tensorsmith.formats.names import visible_names
from tensorsmith.formats.sharded.files import unsupported

OPTIMIZER_FILE = re.compile(r"((?:bf16_)?zero_pp_rank_)(\d+)(_mp_rank_00_optim_states\.pt)")
LATEST = "latest"
_STEP_FILE = re.compile(r"(bf16_)?zero_pp_rank_\d+_mp_rank_\d+_\w+_states\.pt|(layer|expp_rank)_\d+.*_states\.pt")
_MODEL_FILE = re.compile(r"mp_rank_\d+_model_states\.pt")
# A Trainer saves these beside the step folder, and they are what its checkpoint stands for.
_MERGED_MODEL = re.compile(r"((adapter_)?model\.safetensors|pytorch_model\.bin)(\.index\.json)?")
_PARALLELISM = {
    "expert": re.compile(r"(.*expert|expp_rank).*_states\.pt"),
    "pipeline": re.compile(r"layer_\d+.*_states\.pt"),
    "tensor": re.compile(r".*mp_rank_0*[1-9]\d*_\w+_states\.pt"),
}
_LONGEST_TAG = 1024


def _is_step(folder: Input) -> bool:
    model_files = list(filter(_MODEL_FILE.fullmatch, folder.names))
    return len(model_files) > 1 or any(map(_STEP_FILE.fullmatch, folder.names))


def is_checkpoint(folder: Input) -> bool:
    if any(map(_MERGED_MODEL.fullmatch, folder.names)):
        return False
    if _is_step(folder):
        return True
    if LATEST not in folder.names or folder.child(LATEST).is_folder:
        return False
    if folder.names == [LATEST]:
        return True
    inside = (Input(folder.path / name, folder.scope) for name in visible_names(folder))
    return any(each.path.name.startswith("global_step") or _is_step(each) for each in inside if each.is_folder)


def step_folder(folder: Input) -> Input:
    if not _is_step(folder):
        folder = _latest(folder.child(LATEST))
    for kind, pattern in _PARALLELISM.items():
        if name := next(filter(pattern.fullmatch, folder.names), None):
            raise unsupported(
                folder,
                f"{name} shows {kind} parallelism, which only the model's own code can merge. "
                f"Export the model with the framework that trained it.",
            )
    return folder


def _latest(file: Input) -> Input:
    content = file.storage.read(0, min(file.storage.size, _LONGEST_TAG))
    tag = content.decode(json.detect_encoding(content), "replace").strip()  # PowerShell writes UTF-16, or a BOM
    step = file.child(tag)
    if not step.is_folder:
        raise file.error(f"it names the step folder {tag!r}, which is missing. Open the step folder that you want.")
    return step
