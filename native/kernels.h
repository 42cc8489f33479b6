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

// One axis of a box whose values are scaled by blocks.
struct ScaledAxis {
  size_t length, block;
  size_t skipped;  // elements of the first block that lie before the box

  __attribute__((always_inline)) size_t block_count() const { return (skipped + length + block - 1) / block; }
};

struct Kernels {
  // A type's id is its index here.
  const TypeInfo* types;
  int type_count;

  // Returns the index of the first value that the target can't hold, or -1.
  int64_t (*cast)(int from, const uint8_t* source, int to, uint8_t* target, size_t count, bool saturate);
  void (*copy)(const uint8_t* source, uint8_t* target, const Axis* axes, int rank, size_t item_bytes);
  // Reverses the bytes of each `width`-byte word, in place.
  void (*swap_bytes)(uint8_t* data, size_t words, size_t width);
  // Negates `count` words of `width` bytes, `step` bytes apart, in place.
  void (*negate)(uint8_t* data, size_t count, size_t width, size_t step, bool is_float);
  // Turns each float32 x of a box with three axes into (x - zero) * scale, in place. `scales` and
  // `zeros` have a float64 for each block that the box touches. `zeros` may be null.
  void (*scale)(uint8_t* data, const ScaledAxis* axes, const uint8_t* scales, const uint8_t* zeros);
  Comparison (*compare)(int type_a, const uint8_t* a, int type_b, const uint8_t* b, size_t count, Tolerance tolerance);
  Summary (*summarize)(int type, const uint8_t* data, size_t count);
  // Adds each finite value to one of `bins` equal parts of the range, or to the nearest.
  void (*histogram)(int type, const uint8_t* data, size_t count, double low, double high, uint64_t* counts, size_t bins);
};

}  // namespace tensorsmith
