from collections.abc import Sequence

def instruction_sets() -> list[str]: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> None: ...
def can_decode(dtype: str, /) -> bool: ...
def can_encode(dtype: str, /) -> bool: ...
def cast(source: memoryview, source_dtype: str, target: memoryview, target_dtype: str, saturate: bool, /) -> int: ...
def copy(
    shape: Sequence[int],
    item_bytes: int,
    source: memoryview,
    source_strides: Sequence[int],
    source_offset: int,
    target: memoryview,
    target_strides: Sequence[int],
    target_offset: int,
    /,
) -> None: ...
def copy_runs(source: memoryview, offsets: Sequence[int], sizes: Sequence[int], target: memoryview, /) -> None: ...
def swap_bytes(data: memoryview, width: int, /) -> None: ...
def negate(data: memoryview, width: int, step: int, is_float: bool, /) -> None: ...
def scale(
    data: memoryview,
    extent: Sequence[int],
    blocks: Sequence[int],
    skipped: Sequence[int],
    scales: memoryview,
    zeros: memoryview,
    operation: str,
    /,
) -> None: ...
def unpack(packed: memoryview, fields: memoryview, rows: int, bits: int, order: str, /) -> None: ...
def look_up(codes: memoryview, table: memoryview, values: memoryview, /) -> None: ...
def decode_columns(
    words: memoryview,
    bits: int,
    outputs: int,
    groups: memoryview,
    group_size: int,
    scales: memoryview,
    zeros: memoryview,
    values: memoryview,
    dtype: str,
    /,
) -> bool | None: ...
def quantize(
    matrix: memoryview,
    dtype: str,
    rows: int,
    block_rows: int,
    block_columns: int,
    code: str,
    global_scale: float,
    codes: memoryview,
    scales: memoryview,
    /,
) -> tuple[float, float] | None: ...
def largest_magnitude(data: memoryview, dtype: str, /) -> float: ...
def compare(
    a: memoryview, a_dtype: str, b: memoryview, b_dtype: str, rtol: float, atol: float, equal_nan: bool, /
) -> tuple[int, int, int, float, int, float, int, float, float, float, float]: ...
def summarize(
    data: memoryview, dtype: str, /
) -> tuple[int, int, int, int, tuple[float, float], tuple[float, float], float, float]: ...
def histogram(data: memoryview, dtype: str, low: float, high: float, bins: int, /) -> list[int]: ...
def same_bytes(a: memoryview, b: memoryview, /) -> bool: ...
def read_runs(
    descriptor: int, offsets: Sequence[int], sizes: Sequence[int], target: memoryview, /
) -> tuple[int, int] | None: ...

class BufferExporter: ...

def view_memory(address: int, nbytes: int, keep_alive: object, readonly: bool, /) -> memoryview: ...
def address_of(buffer: object, /) -> int: ...
def to_dlpack(
    keep_alive: object,
    address: int,
    device: tuple[int, int],
    element_type: tuple[int, int, int],
    shape: Sequence[int],
    strides: Sequence[int],
    versioned: bool,
    readonly: bool,
    copied: bool,
    /,
) -> object: ...
def from_dlpack(
    capsule: object, /
) -> tuple[object, int, tuple[int, int], tuple[int, int, int], list[int], list[int], bool]: ...
def evaluate(
    code: bytes, working: str, inputs: Sequence[memoryview], dtypes: Sequence[str], out: memoryview, dtype: str, /
) -> bool: ...
def totals(
    code: bytes, working: str, inputs: Sequence[memoryview], dtypes: Sequence[str], rows: int, length: int, /
) -> list[float]: ...
def multiply(
    left: memoryview,
    right: memoryview,
    right_pitch: int,
    out: memoryview,
    rows: int,
    working: str,
    accumulates: bool,
    /,
) -> None: ...
def uniform(key: int, start: int, out: memoryview, /) -> None: ...

class Tally:
    def __init__(self, prefix: int, shift: int, width: int, /) -> None: ...
    def add(self, words: memoryview, /) -> int: ...
    def locate(self, place: int, /) -> tuple[int, int, int]: ...
