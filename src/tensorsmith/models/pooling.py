"""How an embedder makes one vector of a text: sentence-transformers' modules, and llama.cpp's number for that."""

from __future__ import annotations

from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import Input, parsing
from tensorsmith.models.pipelines import MODULES

# By llama.cpp's number: the mode's name, and the flag that older versions save.
_MODES = {1: ("mean", "mean_tokens"), 2: ("cls", "cls_token"), 3: ("lasttoken", "lasttoken")}
_FLAG = "pooling_mode_"
_POOLING = "1_Pooling"
_COMPUTED = ("Transformer", "Pooling", "Normalize")  # the last is llama.cpp's default for any embedding


def pooling_in(folder: Input) -> int | None:
    """None if the folder has no such modules."""
    manifest = folder.child(MODULES)
    if not manifest.exists:
        return None
    with parsing(manifest.path):
        paths = {module["type"].rpartition(".")[2]: module["path"].strip("/") for module in manifest.json()}
    if others := [kind for kind in paths if kind not in _COMPUTED]:
        raise ArgumentError(f"{MODULES} lists a {others[0]} module, which llama.cpp wouldn't apply to the embeddings")
    return _mode_in(folder.child(paths["Pooling"]).child("config.json")) if "Pooling" in paths else None


def _mode_in(file: Input) -> int:
    with parsing(file.path):
        settings = file.json()
        flags = [key.removeprefix(_FLAG) for key, value in settings.items() if key.startswith(_FLAG) and value]
        stated = settings.get("pooling_mode") or flags
        modes = [stated] if isinstance(stated, str) else list(stated)
    numbers = [number for number, names in _MODES.items() if len(modes) == 1 and modes[0] in names]
    if not numbers:
        raise ArgumentError(f"{file.path} pools by {modes}, and llama.cpp only by one of mean, cls and lasttoken")
    if not settings.get("include_prompt", True):
        raise ArgumentError(f"{file.path} has include_prompt=false, and llama.cpp pools the prompt too")
    return numbers[0]


def files_for(number: object, width: int) -> dict[str, object]:
    """The content of each JSON file. There is none for a way of pooling that sentence-transformers lacks."""
    if number not in _MODES:
        return {}
    modules = (("", "Transformer"), (_POOLING, "Pooling"))
    flags = {_FLAG + flag: each == number for each, (_, flag) in _MODES.items()}
    return {
        MODULES: [
            {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for at, (path, kind) in enumerate(modules)
        ],
        f"{_POOLING}/config.json": {"word_embedding_dimension": width, **flags},
    }
