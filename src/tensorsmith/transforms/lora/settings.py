"""peft's settings for an adapter: which of them can be merged, and the scale that they give each module."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.storage.places import Place

# By the start of `init_lora_weights`. Each changes the base before training, and the adapter doesn't hold that change.
_REWRITING = {
    "pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA", "astra": "Astra", "loftq": "LoftQ", "lora_ga": "LoRA-GA",
}  # fmt: skip
_HARMLESS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora", "none")
_VARIANTS = {
    "alora_invocation_tokens": "aLoRA, which is active only after some tokens",
    "arrow_config": "Arrow, which routes each token to other adapters",
    "use_qalora": "QA-LoRA, which pools its inputs",
    "use_bdlora": "BD-LoRA, whose factors are block-diagonal",
    "kasa_config": "KaSA, which truncates the base",
    "layer_replication": "layer_replication, which repeats the base's layers",
}
# By the task_type of a model that has a head for its task, the end of that architecture's name.
TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class Settings:
    def __init__(self, content: Mapping[str, Any], where: Place) -> None:
        self._content, self._where = content, where
        self._refuse_variants()
        self._ranks, self._alphas = self._patterns("rank_pattern"), self._patterns("alpha_pattern")

    def _refuse_variants(self) -> None:
        content = self._content
        kind = "MLX" if "lora_parameters" in content else str(content.get("peft_type") or "LORA")
        if kind.upper() != "LORA":
            raise ArgumentError(f"{self._where}: this adapter is {kind}, and only peft's LoRA can be merged")
        for key, variant in _VARIANTS.items():
            if content.get(key):
                raise ArgumentError(f"{self._where}: this adapter can't be merged exactly. It uses {variant}.")
        start = str(content.get("init_lora_weights", True)).lower()
        if start not in _HARMLESS:
            name = next((name for word, name in _REWRITING.items() if start.startswith(word)), repr(start))
            raise ArgumentError(
                f"{self._where}: this adapter was initialised with {name}, so it belongs to a rewritten base, and "
                f"can't be merged exactly. If it was trained on the very weights that are given, or peft has "
                f"converted it to a plain LoRA, set its init_lora_weights to true."
            )

    def _typed(self, key: str, kind: type[Any]) -> Any:
        """Empty if it is absent or null."""
        value = self._content.get(key) or kind()
        if not isinstance(value, kind):
            raise FormatError(f"{self._where}: {key} must be a {kind.__name__}, not {value!r:.80}")
        return value

    def _patterns(self, key: str) -> list[tuple[re.Pattern[str], object]]:
        """Each matches a whole path, or all that follows one of its dots."""
        try:
            return [(re.compile(rf"(.*\.)?({each})$"), value) for each, value in self._typed(key, dict).items()]
        except re.error as error:
            raise FormatError(f"{self._where}: {key} has a key that is no regular expression: {error}") from None

    def _number(self, key: str, default: int, patterns: list[tuple[re.Pattern[str], object]], path: str) -> float:
        value = next((value for pattern, value in patterns if pattern.match(path)), self._content.get(key, default))
        if not isinstance(value, int | float) or not abs(value) < 1e30:
            raise FormatError(f"{self._where}: {key} must be a number, not {value!r:.80}")
        return value

    def scale(self, path: str, rank: int) -> float:
        """`rank` is that of the stored factors."""
        stated = self._number("r", _DEFAULT_RANK, self._ranks, path)
        if stated != rank:
            raise ArgumentError(
                f"{self._where}: the settings give {path!r} the rank {stated}, but its factors have {rank}. "
                f"They belong to another adapter."
            )
        alpha = self._number("lora_alpha", _DEFAULT_ALPHA, self._alphas, path)
        return alpha / (math.sqrt(rank) if self.flag("use_rslora") else rank)

    def flag(self, key: str) -> bool:
        return bool(self._typed(key, bool))

    @property
    def task(self) -> str | None:
        """Without a task_type, peft notes the class of the model."""
        if stated := self._content.get("task_type"):
            return str(stated)
        model_class = str(self._typed("auto_mapping", dict).get("base_model_class"))
        return next((task for task, ending in TASKS.items() if model_class.endswith(ending)), None)

    def has_own_copy_of(self, module: str) -> bool:
        """Whether the whole module was trained, apart from anything that it was tied to."""
        return any(module.endswith(str(each)) for each in self._typed("modules_to_save", list))

    def parameters_of(self, module: str) -> list[str]:
        """What `target_parameters` may name in it. A bare name stands for that parameter of any module."""
        targets = (str(target).rpartition(".") for target in self._typed("target_parameters", list))
        names = (name for owner, _, name in targets if not owner or f".{module}".endswith(f".{owner}"))
        return list(dict.fromkeys(names))

    def tokens_of(self, module: str) -> list[int]:
        """The rows that were trained. A tied head has those of its embedding."""
        indices = self._content.get("trainable_token_indices")
        if isinstance(indices, dict):
            first = next(iter(indices.values()), None)
            indices = next((rows for key, rows in indices.items() if module.endswith(key)), first)
        if not isinstance(indices, list) or not all(isinstance(index, int) for index in indices):
            raise FormatError(f"{self._where}: trainable_token_indices has no list of rows for {module!r}")
        return indices
