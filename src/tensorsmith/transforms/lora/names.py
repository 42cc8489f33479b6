"""Finding the tensor that an adapter's key means.

An adapter has the names of a model in memory. A checkpoint may have other prefixes or older names, and kohya's scripts
write underscores for dots. So names that differ are compared in a plain form, which has neither wrappers nor dots.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from tensorsmith.errors import ArgumentError, some_of


class _Part(NamedTuple):
    """Of a diffusion model. Each field is a pattern for the start of a name."""

    in_adapter: str
    in_model: str


_PARTS = {
    "denoiser": _Part(
        r"lora_(unet|transformer)_|(unet|transformer|(model\.)?diffusion_model)\.",
        r"(unet|transformer|model\.diffusion_model)\.",
    ),
    "text encoder": _Part(
        r"lora_te1?_|(text_encoder|text_encoders\.clip_l)\.",
        r"(text_encoder|cond_stage_model|conditioner\.embedders\.0|text_encoders\.clip_l)\.",
    ),
    "second text encoder": _Part(
        r"lora_te2_|(text_encoder_2|text_encoders\.clip_g)\.",
        r"(text_encoder_2|conditioner\.embedders\.1|text_encoders\.clip_g)\.",
    ),
    "third text encoder": _Part(
        r"lora_te3_|(text_encoder_3|text_encoders\.t5xxl)\.", r"(text_encoder_3|text_encoders\.t5xxl)\."
    ),
}
_AUTOENCODERS = ("vae.", "first_stage_model.")
_WRAPPERS = re.compile(
    r"(?<![^_])((base|language|text|diffusion)_model|model|transformer(?!_blocks)|processor|base_layer|orig_mod"
    r"|((fsdp|checkpoint)_wrapped_)?module|(?<=vision_tower_)vision_model)_"
)
_QKV = ("q", "k", "v")
# In plain form: a name in memory, and what some checkpoints call that tensor.
_RENAMED = (
    (r"_mlp_", "_block_sparse_moe_"),  # Mixtral
    (r"_mlp_router_", "_block_sparse_moe_gate_"),  # PhiMoE
    (r"^lm_head_", "embed_out_"),  # GPT-NeoX
    (r"_to_out_(?=weight|bias)", "_to_out_0_"),  # diffusers' old attention processors
    (r"LayerNorm_weight$", "LayerNorm_gamma"),  # BERT
    (r"LayerNorm_bias$", "LayerNorm_beta"),
    (r"layers_(\d+)_attention_q_proj_", r"encoder_layer_\1_attention_attention_query_"),  # ViT and its kin
    (r"layers_(\d+)_attention_k_proj_", r"encoder_layer_\1_attention_attention_key_"),
    (r"layers_(\d+)_attention_v_proj_", r"encoder_layer_\1_attention_attention_value_"),
    (r"layers_(\d+)_attention_o_proj_", r"encoder_layer_\1_attention_output_dense_"),
    (r"layers_(\d+)_mlp_fc1_", r"encoder_layer_\1_intermediate_dense_"),
    (r"layers_(\d+)_mlp_fc2_", r"encoder_layer_\1_output_dense_"),
    (r"encoder_layers_(\d+)_self_attn_out_proj_", r"resblocks_\1_attn_out_proj_"),  # OpenCLIP
    (r"encoder_layers_(\d+)_mlp_fc1_", r"resblocks_\1_mlp_c_fc_"),
    (r"encoder_layers_(\d+)_mlp_fc2_", r"resblocks_\1_mlp_c_proj_"),
)
_OPEN_CLIP_QKV = r"encoder_layers_(\d+)_self_attn_([qkv])_proj"
# Words of the original layout of Stable Diffusion and FLUX, and of diffusers'.
_LAYOUTS = {
    "the original": r"(input|output|double|joint)_blocks|middle_block|single_blocks",
    "diffusers'": r"(down|up)_blocks|mid_block|(?<!\d[._])transformer_blocks",
}


class Address(NamedTuple):
    """A module or a tensor, as an adapter names it."""

    part: str | None  # of a diffusion model
    path: str
    prefix: str = ""  # that told the part

    def child(self, name: str) -> Address:
        return self._replace(path=f"{self.path}.{name}")


def address_of(name: str) -> Address:
    for part, patterns in _PARTS.items():
        if match := re.match(patterns.in_adapter, name):
            return Address(part, name[match.end() :], match[0])
    return Address(None, name.removeprefix("base_model.model."))


class Target(NamedTuple):
    """A tensor, or one of several equal bands of its rows."""

    name: str
    band: int = 0
    bands: int = 1


def _plain(name: str) -> str:
    return re.sub("_+", "_", _WRAPPERS.sub("", name.replace(".", "_"))).lstrip("_")


def _paths_in(part: str, names: Collection[str]) -> dict[str, str]:
    """The names in one part of a model, each with what follows that part's prefix."""
    prefix = re.compile(rf"(state_dict\.)?({_PARTS[part].in_model})")
    return {match.string: match.string[match.end() :] for match in filter(None, map(prefix.match, names))}


class _Index:
    """Of a model's names, by the plain forms of their paths."""

    def __init__(self, paths: dict[str, str]) -> None:
        self.paths = paths

    @cached_property
    def whole(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name, path in self.paths.items():
            index.setdefault(_plain(path), []).append(name)
        return index

    @cached_property
    def endings(self) -> dict[str, list[str]]:
        """Without a prefix such as `bert.` or `state_dict.`, which has no layer's number."""
        index: dict[str, list[str]] = {}
        for name, path in self.paths.items():
            starts = (dot.end() for dot in re.finditer(r"\.", re.split(r"\.\d+\.", path)[0]))
            for ending in {_plain(path[start:]) for start in starts}:
                index.setdefault(ending, []).append(name)
        return index


class Finder:
    def __init__(self, names: Collection[str], model_type: str, root: str | None) -> None:
        self._names, self._model_type = names, model_type
        self._root = root and f"{root.rstrip('./')}."
        self._indexes: dict[str | None, _Index] = {}

    def _index(self, part: str | None) -> _Index:
        if part not in self._indexes:
            self._indexes[part] = _Index(self._searched_for(part))
        return self._indexes[part]

    def _searched_for(self, part: str | None) -> dict[str, str]:
        """A model that has no parts is searched whole."""
        if part is None or not any(_paths_in(each, self._names) for each in _PARTS):
            return {name: name for name in self._names}
        return _paths_in(part, self._names)

    def _spellings(self, path: str) -> Iterator[str]:
        first, _, rest = path.partition(".")
        is_prefix = first in self._model_type or first.endswith(("bert", "berta"))  # a task's model holds the base so
        for plain in map(_plain, (path, rest) if is_prefix and rest else (path,)):
            yield plain
            yield from (re.sub(old, new, plain) for old, new in _RENAMED if re.search(old, plain))

    def _candidates(self, address: Address) -> list[str]:
        index = self._index(address.part)
        spellings = list(self._spellings(address.path))
        found = [name for plain in spellings for name in index.whole.get(plain, ())]
        if not found or self._root:
            found += [name for plain in spellings for name in index.endings.get(plain, ())]
        in_root = [name for name in found if self._root and name.startswith(self._root)]
        return list(dict.fromkeys(in_root or found))

    def tensor(self, address: Address) -> str | None:
        name = address.prefix + address.path
        if name in self._names and not self._root:
            return name
        found = self._candidates(address)
        if name in found:
            return name
        if len(found) > 1:  # a VAE has some of a UNet's names
            found = [each for each in found if not each.startswith(_AUTOENCODERS)] or found
        if len(found) > 1:
            raise ArgumentError(f"the adapter's {name!r} could mean {some_of(found)}. Choose one subtree with --root.")
        return found[0] if found else None

    def fused(self, module: Address) -> Target | None:
        """For MultiheadAttention, which has q, k and v in one parameter."""
        if name := self.tensor(module.child("in_proj_weight")):
            return Target(name)
        if match := re.fullmatch(_OPEN_CLIP_QKV, _plain(module.path)):
            name = self.tensor(module._replace(path=f"resblocks.{match[1]}.attn.in_proj_weight"))
            return Target(name, _QKV.index(match[2]), len(_QKV)) if name else None
        return None

    def hint(self, address: Address) -> str:
        """For what wasn't found."""
        index = self._index(address.part)
        if not index.paths:
            return f"The model has no {address.part}."
        ours, theirs = _layout_of([address.path]), _layout_of(index.paths)
        nearest = difflib.get_close_matches(_plain(address.path), index.whole, n=3, cutoff=0)
        hint = f"The nearest names are {some_of([index.whole[plain][0] for plain in nearest])}."
        if ours and theirs and ours != theirs:
            return f"{hint} The adapter is for {ours} layout, and the model has {theirs}. Use a model in that layout."
        return hint


def _layout_of(names: Collection[str]) -> str | None:
    return next((layout for layout, words in _LAYOUTS.items() if any(re.search(words, name) for name in names)), None)
