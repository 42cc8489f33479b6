"""Every option that commands share, declared once: its name, type, default and help.

The groups are the keywords of the public functions, and the command line is built from them. A transform receives
an option by having a keyword of its name. Annotations are evaluated here, since they hold the declarations.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeAlias, TypedDict

from tensorsmith.base.passes import Progress
from tensorsmith.dtype import DTypeLike
from tensorsmith.jobs import values
from tensorsmith.jobs.values import FLAG, GLOBS, TEXT, Kind, Numbers, Paths, Patterns, Permutations, Renames
from tensorsmith.sources.cast import Overflow

if TYPE_CHECKING:
    from concurrent import futures

# The address of a Dask scheduler, or an executor.
Scheduler: TypeAlias = "str | futures.Executor"


class Option(NamedTuple):
    kind: Kind
    help: str
    metavar: str | None = None


class Choosing(TypedDict, total=False):
    """Which of a source's weights are read, and as what."""

    variant: Annotated[str | None, Option(TEXT, "take this variant of a folder's weights, such as fp16", "NAME")]
    dequantize: Annotated[bool, Option(FLAG, "decode quantised weights, to float32")]


class Decoding(Choosing, total=False):
    densify: Annotated[bool, Option(FLAG, "allow sparse tensors to be written as dense ones")]


class Adapting(TypedDict, total=False):
    """The adapters that are merged into them."""

    lora: Annotated[
        Paths, Option(values.PATHS, "merge this LoRA adapter, a folder or a file, into the weights", "PATH")
    ]
    lora_scale: Annotated[
        Numbers, Option(values.NUMBERS, "multiply what the adapters add: one for all, or one for each", "X")
    ]


class Selecting(TypedDict, total=False):
    """Which tensors are taken, and under what names."""

    root: Annotated[str | None, Option(TEXT, "take only this subtree or component, and drop its prefix", "KEY")]
    include: Annotated[Patterns, Option(GLOBS, "take only matching names; * crosses dots", "GLOB")]
    exclude: Annotated[Patterns, Option(GLOBS, "leave out matching names", "GLOB")]
    rename: Annotated[Renames, Option(values.RULES, "rewrite names, as re.sub does", "REGEX=NEW")]


class Targeting(TypedDict, total=False):
    """The runtime that the model is for."""

    target: Annotated[
        str | None,
        Option(values.TARGET, "llama.cpp or transformers: give the model that one's names and layouts", "RUNTIME"),
    ]


class Reading(Decoding, Adapting, Selecting, Targeting, total=False):
    """What is read, in the order in which the options apply."""

    last_wins: Annotated[bool, Option(FLAG, "let a later source replace a tensor of an earlier one")]
    permute: Annotated[Permutations, Option(values.PERMUTATIONS, "reorder the axes of matching tensors", "GLOB=1,0")]


# Those that `load` has too.
_DType: TypeAlias = Annotated[
    DTypeLike | None,
    Option(values.DTYPE, "cast the floating-point tensors: bf16, fp16, fp32, fp64, float8_e4m3fn and others", "T"),
]
_KeepDType: TypeAlias = Annotated[Patterns, Option(GLOBS, "leave matching tensors uncast and unquantised", "GLOB")]
_Overflow: TypeAlias = Annotated[
    Overflow, Option(values.OVERFLOW, "for too large a value: stop (default), clamp, or allow infinity")
]
_Threads: TypeAlias = Annotated[int | None, Option(values.COUNT, "worker threads (default: one a core, up to 8)", "N")]
_Progress: TypeAlias = Annotated[
    Progress | None, Option(values.ANY, "a function, called with the bytes done and those in all")
]


class Changing(TypedDict, total=False):
    """What is done to a model on its way to an output."""

    dtype: _DType
    quantize: Annotated[
        str | None,
        Option(
            values.SCHEME,
            "fp8, fp8_block, w8a8, w8a16, w4a16, nvfp4 or mxfp4; for GGUF, a mix of llama-quantize's, "
            "such as q4_k_m, q5_k_m, q6_k, iq4_xs or q8_0",
            "SCHEME",
        ),
    ]
    imatrix: Annotated[
        values.OptionalPath, Option(values.PATH, "for GGUF, quantise with llama-imatrix's importances", "FILE")
    ]
    tensor_type: Annotated[
        values.TensorTypes,
        Option(values.TENSOR_TYPES, "for GGUF, give matching tensors this type, such as q6_k or f16", "GLOB=TYPE"),
    ]
    keep_dtype: _KeepDType
    overflow: _Overflow
    dedupe: Annotated[bool, Option(FLAG, "write tied tensors once, and record the other names in the metadata")]
    drop_metadata: Annotated[Patterns, Option(GLOBS, "leave out matching metadata", "GLOB")]
    config: Annotated[
        Mapping[str, object] | None,
        Option(values.CONFIG, "set a key of config.json, dotted if nested, to JSON or else text", "KEY=VALUE"),
    ]
    keep_nesting: Annotated[
        bool, Option(FLAG, "for a .pt, write the nested object with its plain values, as an optimizer needs it")
    ]


class Encoding(TypedDict, total=False):
    """The form of the output."""

    metadata: Annotated[
        Mapping[str, object] | None,
        Option(values.METADATA, "set a metadata entry; a TYPE such as uint32 is for GGUF", "KEY[:TYPE]=VALUE"),
    ]
    format: Annotated[str | None, Option(TEXT, "the output format, if the destination's extension doesn't tell", "F")]
    byte_order: Annotated[str, Option(values.BYTE_ORDER, "for HDF5")]
    max_shard_size: Annotated[
        int | str | None,
        Option(values.ANY, "the most tensor data in a folder's file (default: 5GB); splits a GGUF file", "SIZE"),
    ]


class Running(TypedDict, total=False):
    """How a job is run. These never change what it writes, and so are no part of its JobSpec."""

    dry_run: Annotated[bool, Option(FLAG, "check and give the plan, but write nothing")]
    verify: Annotated[bool, Option(FLAG, "read the output back, and compare it, before publishing it")]
    force: Annotated[bool, Option(FLAG, "replace existing output")]
    threads: _Threads
    progress: _Progress


class Distributing(TypedDict, total=False):
    """How a job is shared with other machines and with earlier runs. No part of its JobSpec either."""

    scheduler: Annotated[
        "Scheduler | None", Option(values.ANY, "run on the Dask cluster with this scheduler", "ADDRESS")
    ]
    resume: Annotated[
        bool, Option(FLAG, "keep the shards that an interrupted run finished, and leave this run's if it fails")
    ]


class Loading(Reading, total=False):
    """The keywords of `load`."""

    dtype: _DType
    keep_dtype: _KeepDType
    overflow: _Overflow
    threads: _Threads
    progress: _Progress


class Tracking(Choosing, Selecting, total=False):
    """The keywords of `track`."""

    threads: _Threads
    progress: _Progress


class Writing(Encoding, Running, total=False):
    """The keywords of `generate`."""


class Saving(Targeting, Changing, Writing, total=False):
    """The keywords of `save`."""


class Converting(Reading, Saving, Distributing, total=False):
    """The keywords of `convert`."""


class Merging(Decoding, Selecting, Saving, Distributing, total=False):
    """The keywords that `merge` shares with `convert`."""


def declared(*groups: Any) -> dict[str, Option]:
    return {name: hint.__metadata__[0] for group in groups for name, hint in group.__annotations__.items()}


OPTIONS = declared(Converting)
