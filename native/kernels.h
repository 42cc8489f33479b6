// The table of kernels. kernels/kernels.cpp fills one copy of it for each instruction set.
// Kernels trust their arguments: module.cpp checks every extent first.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorsmith {

constexpr int kMaxRank = 64;

// Elements are stored in whole blocks: 1 in 4 bytes for float32, 2 in 1 byte for float4.
struct TypeInfo {
  const char* name;
  size_t block_size;
  size_t block_bytes;
  bool encodable;
};

// GGUF's types, whose blocks have scales.
static constexpr bool is_quantised(size_t block_size) { return block_size >= 32; }

// How much an error in each column of a matrix counts: float32, finite and not negative.
struct Importance {
  const uint8_t* values;  // null if there is none
  size_t columns;         // a whole number of blocks
};

// One axis of a strided copy. Strides are in bytes.
struct Axis {
  int64_t length;
  int64_t source_stride;
  int64_t target_stride;
};

// A pair matches when |a - b| <= absolute + relative * |b|.
struct Tolerance {
  double relative, absolute;
  bool equal_nan;
};

// The sums and max_rel cover the pairs that are finite on both sides, and max_rel skips b == 0.
// A mismatch that involves NaN or infinity makes max_abs infinite. Of equal errors the first counts.
struct Comparison {
  uint64_t mismatches, first_mismatch, finite;
  double max_abs;
  uint64_t max_abs_at;
  double max_rel;
  uint64_t max_rel_at;
  double squared_error, dot, squares_a, squares_b;
};

// Of the finite values. An extreme is the sum of two doubles, which holds a 64-bit integer exactly.
struct Summary {
  uint64_t finite, zeros, nans, infinities;
  double min[2], max[2];
  double mean, deviations;  // the sum of squared deviations from the mean
};

// The sums and maxima cover the finite values, and the change those that were finite before too.
// A position counts only if there is such a value. Of equal changes the first counts.
struct Update {
  uint64_t nans, first_nan, infinities, first_infinity;
  double squares, max_abs, squared_change, max_change;
  uint64_t max_change_at;
};

// One axis of a box whose values are scaled by blocks.
struct ScaledAxis {
  size_t length, block;
  size_t skipped;  // elements of the first block that lie before the box

  __attribute__((always_inline)) size_t block_count() const { return (skipped + length + block - 1) / block; }
};

enum class Operation { kMultiply, kDivide, kAdd };

// Of the fields in a packed stream. All but the first are for 4 bits.
enum class FieldOrder { kLowFirst, kHighFirst, kEvensFirst };

// A matrix with a column for each output, down which its codes are packed into 32-bit words, lowest bits first.
struct PackedColumns {
  const uint8_t* words;
  size_t inputs, outputs, bits;
  size_t pitch;                   // of the rows of words, scales and zeros, in elements
  const uint32_t* groups;         // of each input
  const uint8_t *scales, *zeros;  // float32 [groups, outputs]
};

// What a weight is quantised to. An offset integer has half its range added. 4-bit codes are packed low first.
enum class Code { kFloat8, kInt8, kOffsetInt8, kOffsetInt4, kNvFloat4, kMxFloat4 };

constexpr size_t kNarrowestBlock = 16;

// Blocks at the edges may be short. Scales are bytes for the 4-bit floats, and otherwise of the matrix's type.
struct Quantization {
  Code code;
  const uint8_t* matrix;
  size_t rows, columns, block_rows, block_columns;
  float global_scale;  // NVFP4's
  uint8_t *codes, *scales;
};

struct QuantizationError {
  double squared_error, squares;
  bool is_finite;  // if the matrix isn't, the work has stopped part-way
};

// A program runs on registers that each hold a batch of float32 or float64. The names are those in Python.
enum class Opcode : uint32_t {
  kLoad, kConstant, kAdd, kSubtract, kMultiply, kDivide, kNegate, kAbsolute, kLess, kWhere, kStore, kTotal
};

// `target` and `operands` are registers. A load's first operand is an input, and a total's target is its number.
struct Step {
  Opcode opcode;
  uint32_t target, operands[4];  // the last one pads
  double constant;
};

constexpr size_t kRegisterLength = 512;

struct Input {
  const uint8_t* data;
  int type;
  bool is_scalar;
};

struct Program {
  const Step* steps;
  size_t step_count;
  bool is_double;
  const Input* inputs;
  uint8_t* registers;  // aligned to 64 bytes
  int output_type;
  uint8_t* output;
};

// Row-major matrices of float32 or float64. Only the right one may have gaps between its rows.
struct Product {
  const uint8_t *left, *right;
  uint8_t* output;
  size_t rows, depth, columns, right_pitch;
  bool is_double, accumulates;
};

struct Kernels {
  // A type's id is its index here.
  const TypeInfo* types;
  int type_count;

  // Returns the index of the first value that the target can't hold, or -1.
  int64_t (*cast)(int from, const uint8_t* source, int to, uint8_t* target, size_t count, bool saturate);
  // As cast(), from whole rows of float32 to a quantised type.
  int64_t (*encode_blocks)(const uint8_t* source, int to, uint8_t* target, size_t count, Importance importance);
  void (*copy)(const uint8_t* source, uint8_t* target, const Axis* axes, int rank, size_t item_bytes);
  // Reverses the bytes of each `width`-byte word, in place.
  void (*swap_bytes)(uint8_t* data, size_t words, size_t width);
  // Negates `count` words of `width` bytes, `step` bytes apart, in place.
  void (*negate)(uint8_t* data, size_t count, size_t width, size_t step, bool is_float);
  // Turns each float32 x of a box with three axes into (x - zero) * scale, in place. `scales` and
  // `zeros` have a float64 for each block that the box touches. `zeros` may be null, and is for the
  // other operations, which give x / scale and x + scale.
  void (*scale)(uint8_t* data, const ScaledAxis* axes, const uint8_t* scales, const uint8_t* zeros, Operation operation);
  Comparison (*compare)(int type_a, const uint8_t* a, int type_b, const uint8_t* b, size_t count, Tolerance tolerance);
  Summary (*summarize)(int type, const uint8_t* data, size_t count);
  Update (*follow)(int type, const uint8_t* data, int earlier_type, const uint8_t* earlier, size_t count);
  // Adds each finite value to one of `bins` equal parts of the range, or to the nearest.
  void (*histogram)(int type, const uint8_t* data, size_t count, double low, double high, uint64_t* counts, size_t bins);
  // Gives each of `count` fields, of 1 to 8 bits, a byte.
  void (*unpack)(const uint8_t* packed, uint8_t* fields, size_t count, int bits, FieldOrder order);
  // From bytes to float32. `table` is padded to 256 entries. If it has up to 16, a code's low four bits count.
  void (*look_up)(const uint8_t* codes, const float* table, size_t entries, uint8_t* values, size_t count);
  // Gives (code - zero) * scale, as float32 [outputs, inputs].
  void (*decode_columns)(const PackedColumns& job, uint8_t* values);
  // These two take float16, bfloat16 or float32.
  QuantizationError (*quantize)(int type, const Quantization& job);
  double (*largest_magnitude)(int type, const uint8_t* data, size_t count);
  // Runs a program on a range of elements, and adds to its totals. Returns whether the output's type holds every value.
  bool (*evaluate)(const Program& program, size_t start, size_t stop, double* totals);
  void (*multiply)(const Product& product);
  // Float32 in [0, 1), which depend on the key and on their positions alone.
  void (*uniform)(uint64_t key, uint64_t start, uint8_t* values, size_t count);
  // Counts the 32-bit words whose bits above `shift + width` are `prefix`, by their `width` bits above `shift`.
  void (*tally)(const uint8_t* words, size_t count, uint32_t prefix, int shift, int width, uint32_t* counts);
  uint32_t (*crc32c)(const uint8_t* data, size_t count);
};

}  // namespace tensorsmith
