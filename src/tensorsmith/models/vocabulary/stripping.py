"""Added tokens that swallow the white space beside them. GGUF has no flags for that: llama.cpp goes by the name."""

from __future__ import annotations

import re

from tensorsmith.errors import some_of
from tensorsmith.models.vocabulary.stored import Stored
from tensorsmith.models.vocabulary.tokens import AddedToken, Vocabulary

NAME_KEY = "general.name"
# With such a name, every added token swallows the white space after it, except for three.
_PHI3 = "phi-?3"
_EXCEPTED = ("<unk>", "<s>", "<|endoftext|>")
_REQUIRED = ("</s>", *_EXCEPTED)  # or the model doesn't load


def model_name(model_type: str, vocabulary: Vocabulary, *, keeps_spaces: bool) -> str:
    """The name under which the fewest tokens behave differently. Warns of those."""
    added = vocabulary.added.values()
    wrong_as_usual = [token.content for token in added if token.rstrip]
    wrong_as_phi3 = [token.content for token in added if token.rstrip != (token.content not in _EXCEPTED)]
    has_required = all(vocabulary.ids.get(token, vocabulary.rows) < vocabulary.rows for token in _REQUIRED)
    is_phi3 = has_required and len(wrong_as_phi3) < len(wrong_as_usual)
    wrong = [*(wrong_as_phi3 if is_phi3 else wrong_as_usual), *(token.content for token in added if token.lstrip)]
    if wrong and keeps_spaces:
        vocabulary.warnings.append(
            f"llama.cpp can't follow the lstrip and rstrip flags of {some_of(list(dict.fromkeys(wrong)))}, so white "
            f"space beside them gives other tokens than in transformers."
        )
    if words := [token.content for token in added if token.single_word]:
        vocabulary.warnings.append(f"llama.cpp finds {some_of(words)} inside a word too, unlike transformers.")
    if is_phi3:
        return model_type if model_type == "phi3" else f"{model_type} with phi3 tokens"
    return re.sub(_PHI3, "phi", model_type)


def restored(stored: Stored, added: dict[int, AddedToken]) -> dict[int, AddedToken]:
    """With the flags that llama.cpp gives them."""
    if not re.search(_PHI3, stored.metadata.get(NAME_KEY, ""), re.IGNORECASE):
        return added
    return {id: token._replace(rstrip=token.content not in _EXCEPTED) for id, token in added.items()}
