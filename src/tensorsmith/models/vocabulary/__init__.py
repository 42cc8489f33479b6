"""A tokenizer as GGUF metadata, and the way back.

`byte_level`, `sentencepiece` and `wordpiece` each handle one kind, in both directions. They fill a `Vocabulary` from a
`Saved` tokenizer, and describe a `Stored` one for tokenizer.json. The other modules are common to all kinds.
"""

from tensorsmith.models.vocabulary.exporting import Exported, to_gguf
from tensorsmith.models.vocabulary.importing import Imported, from_gguf

__all__ = ["Exported", "Imported", "from_gguf", "to_gguf"]
