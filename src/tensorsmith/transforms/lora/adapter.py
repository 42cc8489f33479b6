"""Reading an adapter, as peft, diffusers, kohya's scripts or ComfyUI save it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.errors import ArgumentError, FormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.containers import unwrapped
from tensorsmith.models import checkpoints
from tensorsmith.models.config import Config
from tensorsmith.models.weights import ADAPTER_CONFIG, weights_name
from tensorsmith.storage.places import Place
from tensorsmith.transforms.checks import refuse_unreadable
from tensorsmith.transforms.lora.names import Address, address_of
from tensorsmith.transforms.lora.settings import Settings
from tensorsmith.transforms.lora.weights import factor

_NAMED = r"(\.[^.]+)?"  # a state dict has the adapter's name here, such as `default`
_FACTOR = r"[._]lora(_linear_layer)?[._]"
# The end of a key, by the role that its tensor has in a module.
_ROLES = {
    "up_bias": rf"{_FACTOR}(B|up){_NAMED}\.bias",
    "down": rf"{_FACTOR}(A|down){_NAMED}(\.weight)?",
    "up": rf"{_FACTOR}(B|up){_NAMED}(\.weight)?",
    "embedding_down": rf"\.lora_embedding_A{_NAMED}",
    "embedding_up": rf"\.lora_embedding_B{_NAMED}",
    "magnitude": rf"\.lora_magnitude_vector{_NAMED}(\.weight)?",
    "tokens": rf"\.token_adapter\.trainable_tokens_delta{_NAMED}",
}
_KOHYA_ROLES = {"alpha": r"(_lora\.down\.weight)?\.alpha", "diff": r"\.diff", "diff_b": r"\.diff_b"}
_PAIRS = (("down", "up"), ("embedding_down", "embedding_up"))
_OTHER_KINDS = {
    r"\.hada_": "LyCORIS's LoHa",
    r"\.lokr_": "LyCORIS's LoKr",
    r"\.oft_": "OFT",
    r"\.lora_mid\b": "LyCORIS's LoCon, with a Tucker core",
    r"\.dora_scale$": "LyCORIS's DoRA",
    r"\.[ab][12]\.weight$": "LyCORIS's GLoRA",
    r"\.(ia3_l|on_input)\b": "IA3",
    r"\.lora_E\b": "AdaLoRA",
    r"\.lora_[ab]$": "an MLX or GGUF adapter",
}
_WRAPPED = r"\.(token_adapter\.)?base_layer(?=\.(weight|bias)$)"
_COPY = rf"\.modules_to_save{_NAMED}(?=\.[^.]+$)"
_FOR_TRAINING = r"\.(original_module\.|lora_velora_|lora_monteclora_)"  # these take no part in inference
_METADATA_KEY = "lora_adapter_metadata"


class Module(NamedTuple):
    """What an adapter adds to one of a model's modules."""

    address: Address
    key: str  # of one of its tensors, for messages
    tensors: dict[str, Tensor]  # by role
    settings: Settings | None

    def scale(self, rank: int) -> float:
        if self.settings is not None:
            return self.settings.scale(self.address.path, rank)
        alpha = self.tensors.get("alpha")
        return 1 if alpha is None else float(as_tensor(factor(alpha))) / rank


class Replacement(NamedTuple):
    """A tensor that takes the place of the base's, before anything is added."""

    address: Address
    tensor: Tensor
    is_own: bool  # whether it was trained apart from what the base ties it to


class Adapter(NamedTuple):
    place: Place
    folder: Place | None  # that has its config, and may have its tokenizer
    files: tuple[Place, ...]
    settings: Settings | None
    modules: list[Module]
    replacements: list[Replacement]

    @property
    def task(self) -> str | None:
        return self.settings.task if self.settings else None


def read_adapter(place: Place, scope: Scope) -> Adapter:
    given = unwrapped(Input(place, scope))
    checkpoint = checkpoints.read(_entry_of(given))
    file = checkpoint.origin.path or place
    config_file = file.parent / ADAPTER_CONFIG
    config = Config(config_file, scope)
    if _is_named_as_pefts(file.name) and not config.exists and _METADATA_KEY not in checkpoint.metadata:
        raise ArgumentError(f"{file}: its scale is in {ADAPTER_CONFIG}, which is missing. Put that beside it.")
    is_pefts = _is_named_as_pefts(file.name) or any(key.startswith("base_model.") for key in checkpoint)
    has_config = (is_pefts or given.is_folder) and config.exists
    settings = Settings(config.content, config_file) if has_config else None
    files = (file, config_file, *checkpoint.origin.shards)
    folder = file.parent if has_config else None
    return Adapter(place, folder, files, settings, *contents_of(checkpoint, settings))


def contents_of(checkpoint: Checkpoint, settings: Settings | None) -> tuple[list[Module], list[Replacement]]:
    refuse_unreadable(checkpoint)
    modules, others = _grouped(checkpoint, settings)
    return modules, _replacements(others, settings, checkpoint)


def _is_named_as_pefts(file: str) -> bool:
    names = weights_name(file)
    return names is not None and names.is_adapter


def _entry_of(given: Input) -> Input:
    """A folder may have a whole model too, or a trainer's state."""
    if given.path.name == ADAPTER_CONFIG:
        given = Input(given.path.parent, given.scope)
    own = [name for name in given.names if _is_named_as_pefts(name) or name.startswith("pytorch_lora_weights.")]
    return given.child(max(own, key=lambda name: name.endswith(".safetensors"))) if own else given


def _grouped(checkpoint: Checkpoint, settings: Settings | None) -> tuple[list[Module], dict[str, Tensor]]:
    """The modules, and the tensors that belong to none."""
    roles = _ROLES if settings else _KOHYA_ROLES | _ROLES
    ending = re.compile("(?:" + "|".join(f"(?P<{role}>{pattern})" for role, pattern in roles.items()) + ")$")
    embedded = _embedded_settings(checkpoint)
    modules: dict[Address, Module] = {}
    others: dict[str, Tensor] = {}
    for key, tensor in checkpoint.items():
        _refuse_other_kind(key, checkpoint)
        match = ending.search(key)
        if match is None or match.lastgroup is None:
            others[key] = tensor
            continue
        address = address_of(key[: match.start()])
        own_settings = settings or embedded.get(key.partition(".")[0]) or embedded.get("")
        module = modules.setdefault(address, Module(address, key, {}, own_settings))
        if (earlier := module.tensors.setdefault(match.lastgroup, tensor)) is not tensor:
            raise ArgumentError(f"{checkpoint.where}{earlier.name!r} and {key!r} are for one weight. Keep one adapter.")
    if not modules:
        listing = f": its tensors are {some_of(list(others))}" if others else ", as it has no tensor"
        raise ArgumentError(
            f"{checkpoint.where}this is no LoRA adapter{listing}. The base is the source, and --lora the adapter."
        )
    for module in modules.values():
        _require_whole(module, checkpoint)
    return list(modules.values()), others


def _refuse_other_kind(key: str, checkpoint: Checkpoint) -> None:
    for pattern, kind in _OTHER_KINDS.items():
        if re.search(pattern, key):
            raise ArgumentError(f"{checkpoint.where}this is {kind}, as {key!r} shows, and only LoRA can be merged")


def _require_whole(module: Module, checkpoint: Checkpoint) -> None:
    roles = module.tensors.keys()
    halves = [len(roles & set(pair)) for pair in _PAIRS]
    if 1 in halves or (roles & {"alpha", "magnitude", "up_bias"} and 2 not in halves):
        raise FormatError(f"{checkpoint.where}the module of {module.key!r} lacks one of its two factors")
    if module.settings and module.settings.flag("use_dora") and 2 in halves and "magnitude" not in roles:
        raise FormatError(f"{checkpoint.where}its settings say DoRA, but {module.key!r} has no magnitudes beside it")


def _replacements(
    tensors: Mapping[str, Tensor], settings: Settings | None, checkpoint: Checkpoint
) -> list[Replacement]:
    """peft saves the original of a module and the trained copy too, beside the plain name."""
    found: dict[str, Replacement] = {}
    for key, tensor in tensors.items():
        if settings is None and not key.startswith("base_model."):
            raise ArgumentError(
                f"{checkpoint.where}{key!r} is no part of a LoRA, so the adapter can't be merged exactly"
            )
        name = re.sub(_COPY, "", re.sub(_WRAPPED, "", key))
        if re.search(_FOR_TRAINING, key) or (name in found and name != key):
            continue
        is_listed = settings is not None and settings.has_own_copy_of(name.rpartition(".")[0])
        found[name] = Replacement(address_of(name), tensor, is_listed or bool(re.search(_COPY, key)))
    return list(found.values())


def _embedded_settings(checkpoint: Checkpoint) -> dict[str, Settings]:
    """diffusers keeps them in the header. They are by component, which is "" in a file for one model."""
    try:
        entries = dict(json.loads(checkpoint.metadata.get(_METADATA_KEY, "{}")))
    except (ValueError, TypeError):
        raise FormatError(f"{checkpoint.where}its {_METADATA_KEY} is no JSON object") from None
    contents: dict[str, dict[str, Any]] = {}
    for key, value in entries.items():
        component, _, name = str(key).rpartition(".")
        contents.setdefault(component, {})[name] = value
    assert checkpoint.origin.path is not None
    return {component: Settings(content, checkpoint.origin.path) for component, content in contents.items()}
