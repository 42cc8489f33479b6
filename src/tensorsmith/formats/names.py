"""What the names in a folder say: which are weights, indexes, or the state of training."""

from __future__ import annotations

import re

from tensorsmith.formats.base import Input

_COMPRESSIONS = "gz|zst|xz|bz2|lz4|lzma|z"
WEIGHTS = re.compile(
    r"\.(safetensors|sft|bin|pt|pth|th|ckpt|pkl|h5|hdf5|keras|msgpack|onnx|onnx_data|gguf|ot|tflite|np[yz]|distcp)$",
    re.IGNORECASE,
)
CONTAINERS = re.compile(rf"(\.tar)?\.(tar|tgz|zip|nemo|mar|{_COMPRESSIONS})$", re.IGNORECASE)
INDEX = re.compile(r"\.index(\.\w+)?\.json$", re.IGNORECASE)
TORCH_TAR = ("storages", "tensors", "pickle")  # the members of a tar that is PyTorch's first format
TORCH_PICKLE = "data.pkl"  # in the zip of `torch.save`
# At the top of what torch.export and torch.package write, neither of which is read.
PT2_MARKER, PACKAGE_FOLDER = "archive_format", ".data"
# How the notes on other checkpoints in the folder begin.
TRAINING_STATE_NOTE, OTHER_MODELS_NOTE = "the training state in", "the other models in"

# Text rather than compiled patterns, since most folders need few of them.
_LATER_GGUF_PART = r"-(?!00001)\d{5}-of-\d{5}\.gguf$"  # the first part finds these
# Where accelerate, verl, Megatron and others put the model, with small files of their own state beside it.
_MODEL_FOLDER = r"pytorch_model(_fsdp_\d+|_\d+)?|actor|critic|mp_rank_[\d_]+|model"
_COMPRESSED = rf"\.({_COMPRESSIONS})$"
_PACKED_MODEL = r"(?i).*\.nemo|.*(model|weights|checkpoint|ckpt).*\.(tar|tgz|zip|tar\.\w+)"
_PIECES_FOLDER = "sharded"  # what torch consolidates the files beside it from
_STATE_WORDS = (
    r"_(optim(i[sz]ers?)?|opt_state|sched(ulers?)?|(grad|loss)?scaler|sampler|data_?loader|rng|args|custom_checkpoint"
    r"|(random|dl|extra|recipe|trainer|training)_states?|train_state_pt)(?=_)"
)
# What may stand beside those in the name of a file of state. With any other word it may be a model's.
_FILLER_WORDS = (
    r"_(states?|dict|lr|training|train|latest|last|step|rank|world|size|of|shard|zero|fsdp|[dmpte]p|bf|fp"
    r"|pt|pth|bin|pkl|safetensors|index|json)(?=_)"
)
_STATE_TENSOR = (
    r"(^|[._])(rng|random_state|(manual|random)_seed)([._]|$)"
    r"|^(python|numpy|cpu|cuda)(\.\d+)*$"  # as a Trainer saves its generators
    r"|(^|\.)(state\.\d+\.\w+|exp_avg(_sq)?|momentum_buffer)$"
)


def is_training_state(name: str) -> bool:
    """By the words in a file's name: `optimizer_1.bin` and `random_states_0.pkl`, but not `llama_no_optim.pt`."""
    words = f"_{'_'.join(re.findall('[a-z]+', name.lower()))}_"
    rest, count = re.subn(_STATE_WORDS, "", words)
    return count > 0 and re.sub(_FILLER_WORDS, "", rest) == "_"


def is_state_tensor(name: str) -> bool:
    """Whether it is an optimizer's moment or a generator's state."""
    return bool(re.search(_STATE_TENSOR, name))


def uncompressed(name: str) -> str:
    return re.sub(_COMPRESSED, "", name)


def is_compressed_model(name: str) -> bool:
    """Such as `model.pt.gz`, or joblib's file, which often is compressed."""
    plain = uncompressed(name)
    return plain.endswith(".joblib") or (plain != name and bool(WEIGHTS.search(plain)))


def is_packed_model(name: str) -> bool:
    """An archive that is named as a model's, and not as a dataset's."""
    return bool(CONTAINERS.search(name) and re.fullmatch(_PACKED_MODEL, name))


def visible_names(folder: Input) -> list[str]:
    return [name for name in folder.names if not name.startswith(".")]


def has_weights(folder: Input) -> bool:
    return any(WEIGHTS.search(name) or INDEX.search(name) for name in folder.names)


def state_names(folder: Input) -> list[str]:
    """A pipeline's `scheduler/` is no state, as it has only a config. verl saves its data loader as `data.pt`."""
    names = [name for name in visible_names(folder) if is_training_state(name)]
    names = [name for name in names if WEIGHTS.search(name) or INDEX.search(name) or has_weights(folder.child(name))]
    is_verl = "data.pt" in folder.names and "actor" in folder.names and has_weights(folder.child("actor"))
    return [*names, "data.pt"] if is_verl else names


def model_names(folder: Input) -> list[str]:
    """What in the folder may be a model, going by names."""
    state = state_names(folder)
    names = [name for name in visible_names(folder) if name not in state]
    indexes = [name for name in names if INDEX.search(name)]
    files = [name for name in names if WEIGHTS.search(name) and not re.search(_LATER_GGUF_PART, name)]
    subfolders = [name for name in names if re.fullmatch(_MODEL_FOLDER, name) and has_weights(folder.child(name))]
    if found := indexes or files + subfolders:
        return found
    if compressed := list(filter(is_compressed_model, names)):
        return compressed
    return [_PIECES_FOLDER] if _PIECES_FOLDER in names and has_weights(folder.child(_PIECES_FOLDER)) else []
