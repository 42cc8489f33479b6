// Compiled once for each instruction set. Everything but the table has internal linkage, or the
// linker could keep an AVX-512 copy of a shared function and run it on a processor without it.
#include "cast.h"
#include "compare.h"
#include "copy.h"
#include "crc32c.h"
#include "dequantize.h"
#include "evaluate.h"
#include "follow.h"
#include "in_place.h"
#include "masks.h"
#include "multiply.h"
#include "quantize.h"
#include "summarize.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensorsmith needs a little-endian processor");

namespace tensorsmith {

extern const Kernels TS_KERNELS;
const Kernels TS_KERNELS = {
    kTypes, kTypeCount, cast, encode_blocks, copy, swap_bytes, negate, scale, compare, summarize, follow, histogram,
    unpack, look_up, decode_columns, quantize, largest_magnitude, evaluate, multiply, uniform, tally, crc32c,
};

}  // namespace tensorsmith
