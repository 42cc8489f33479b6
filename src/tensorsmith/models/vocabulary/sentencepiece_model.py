"""tokenizer.model, which is SentencePiece's ModelProto."""

from __future__ import annotations

import struct
from array import array

from tensorsmith.base import limits
from tensorsmith.formats.base import Input
from tensorsmith.formats.protobuf import Field, Wire
from tensorsmith.models.tokenizer_json import read_bytes
from tensorsmith.models.vocabulary.tokens import BYTE, NORMAL
from tensorsmith.storage.base import InMemory

# The numbers of the fields, by message.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3  # ModelProto
_TEXT, _SCORE, _TYPE = 1, 2, 3  # SentencePiece
_MODEL_TYPE, _WHITESPACE_AS_SUFFIX = 3, 24  # TrainerSpec
_NAME, _CHARSMAP, _DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACES, _ESCAPE_WHITESPACES = 1, 2, 3, 4, 5  # NormalizerSpec
_TEXT_TAG, _SCORE_TAG, _TYPE_TAG = 0x0A, 0x15, 0x18
_ALGORITHMS = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}
_FLOAT = struct.Struct("<f")


class SentencePieceModel:
    def __init__(self, file: Input) -> None:
        self.pieces: list[str] = []
        self.scores, self.types = array("f"), array("i")
        self._data = read_bytes(file)
        self._wire = Wire(InMemory(str(file.path), self._data))
        specs = self._read_fields()
        trainer, normalizer = specs.get(_TRAINER), specs.get(_NORMALIZER)
        if not self.pieces or trainer is None or normalizer is None or not set(self.types) <= {*range(1, BYTE + 1)}:
            raise ValueError("it is not a whole SentencePiece model")
        self.algorithm = _ALGORITHMS.get(_number(trainer, _MODEL_TYPE, default=1), "unknown")
        self.puts_spaces_last = bool(_number(trainer, _WHITESPACE_AS_SUFFIX, default=0))
        has_rules = _CHARSMAP in normalizer and normalizer[_CHARSMAP].stop > normalizer[_CHARSMAP].start
        name = self._wire.text(normalizer[_NAME]) if _NAME in normalizer else "user_defined"
        self.normalizer = name if has_rules else None
        self.adds_space = bool(_number(normalizer, _DUMMY_PREFIX, default=1))
        self.removes_extra_spaces = bool(_number(normalizer, _REMOVE_EXTRA_WHITESPACES, default=1))
        self.escapes_spaces = bool(_number(normalizer, _ESCAPE_WHITESPACES, default=1))

    def _read_fields(self) -> dict[int, dict[int, Field]]:
        """Takes the pieces, and gives the other messages."""
        wire, specs, position = self._wire, {}, 0
        while (position := self._read_plain_pieces(position)) < len(self._data):
            wire.steps.spend(10)
            field = wire.field(position)
            wire.storage.require(field.start, field.stop - field.start)
            if field.number == _PIECES:
                self._read_piece(self._by_number(field))
            elif field.number in (_TRAINER, _NORMALIZER):
                specs[field.number] = self._by_number(field)
            position = field.stop
        return specs

    def _by_number(self, message: Field) -> dict[int, Field]:
        return {field.number: field for field in self._wire.fields(message)}

    def _read_piece(self, fields: dict[int, Field]) -> None:
        self.pieces.append(self._data[fields[_TEXT].start : fields[_TEXT].stop].decode())
        self.scores.append(_FLOAT.unpack_from(self._data, fields[_SCORE].start)[0] if _SCORE in fields else 0.0)
        self.types.append(_number(fields, _TYPE, default=NORMAL))

    def _read_plain_pieces(self, position: int) -> int:
        """Those of under 128 bytes, with a text, a score and perhaps a type. Wire would take ten times as long."""
        data, most = self._data, limits.ENTRIES.value
        while position + 4 < len(data) and len(self.pieces) <= most:
            tag, size, text_tag, length = data[position : position + 4]
            score_at, stop = position + 4 + length, position + 2 + size
            if not (tag == text_tag == _TEXT_TAG and size < 128 and stop <= len(data)):
                break
            has_type = stop == score_at + 7 and data[stop - 2] == _TYPE_TAG
            if not (has_type or stop == score_at + 5) or data[score_at] != _SCORE_TAG:
                break
            self.pieces.append(data[position + 4 : score_at].decode())
            self.scores.append(_FLOAT.unpack_from(data, score_at + 1)[0])
            self.types.append(data[stop - 1] if has_type else NORMAL)
            position = stop
        limits.ENTRIES.check(len(self.pieces), self._wire.storage.path)
        return position


def _number(fields: dict[int, Field], number: int, default: int) -> int:
    return fields[number].value if number in fields else default
