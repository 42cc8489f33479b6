// Float32 arrays to GGUF's quantised types: gathers blocks into panels, and scatters what their encoder gives.
#pragma once

#include "block_encoders.h"
#include "codecs.h"
#include "copy.h"

namespace {

using tensorsmith::Importance;

// Elements in the largest panel of any build: a multiple of all the others.
constexpr size_t kLargestPanel = 16 * 256;

// From rows of `length` floats to a vector for each position.
TS_INLINE void gather_panel(const u8* blocks, size_t length, Floats* panel) {
  for (size_t i = 0; i < length; i += kPanelBlocks) {
    transpose_square<u32, sizeof(Floats)>(blocks + 4 * i, 4 * length, reinterpret_cast<u8*>(panel + i), sizeof(Floats));
  }
}

// `bytes` is padded to whole words.
template <size_t kBlockBytes>
TS_INLINE void scatter_panel(const Ints* bytes, u8* target, size_t blocks) {
  constexpr size_t kWords = (kBlockBytes + 3) / 4, kPadded = (kWords + kPanelBlocks - 1) / kPanelBlocks * kPanelBlocks;
  Words words[kPadded];
  for (size_t i = 0; i < kWords; ++i) {
    const auto byte = [&](int number) { return Words(bytes[4 * i + number] & 0xFF) << 8 * number; };
    words[i] = byte(0) | byte(1) | byte(2) | byte(3);
  }
  for (size_t i = kWords; i < kPadded; ++i) words[i] = Words{};
  alignas(64) u8 rows[kPanelBlocks][4 * kPadded];
  for (size_t i = 0; i < kPadded; i += kPanelBlocks) {
    transpose_square<u32, sizeof(Words)>(reinterpret_cast<u8*>(words + i), sizeof(Words), &rows[0][4 * i], sizeof rows[0]);
  }
  for (size_t block = 0; block < blocks; ++block) memcpy(target + block * kBlockBytes, rows[block], kBlockBytes);
}

// The position of the first value that is NaN or beyond the limit, or `count`.
size_t first_beyond(const u8* values, size_t count, float limit) {
  i32 largest = 0;
  for (size_t i = 0; i < count; ++i) {
    const i32 magnitude = magnitude_bits(load<float>(values, i));
    largest = magnitude > largest ? magnitude : largest;
  }
  if (largest <= magnitude_bits(limit)) return count;
  size_t first = 0;
  while (first < count && __builtin_fabsf(load<float>(values, first)) <= limit) ++first;
  return first;
}

TS_INLINE float within(float value, float limit) {
  return __builtin_fabsf(value) <= limit ? value : value > 0 ? limit : value < 0 ? -limit : 0;
}

// The mean square of the row that a position is in. It keeps the last.
class RowMeanSquares {
 public:
  RowMeanSquares(const u8* values, size_t columns, float limit) : values_(values), columns_(columns), limit_(limit) {}

  float at(size_t position) {
    if (position < row_end_) return mean_square_;
    const size_t start = position - position % columns_;
    row_end_ = start + columns_;
    float sum = 0;
    for (size_t i = start; i < row_end_; ++i) {
      const float value = within(load<float>(values_, i), limit_);
      sum += value * value;
    }
    return mean_square_ = sum / columns_;
  }

 private:
  const u8* values_;
  size_t columns_, row_end_ = 0;
  float limit_, mean_square_ = 0;
};

template <class Type>
int64_t encode_panels(const u8* source, u8* target, size_t count, Importance importance) {
  using Encoder = BlockEncoder<Type>;
  constexpr size_t kSize = Type::kBlockSize, kPanelSize = kPanelBlocks * kSize;
  Floats values[kSize], importances[kSize];
  Ints bytes[Type::kBlockBytes + 3] = {};
  alignas(64) u8 staged[4 * kPanelSize];
  Panel panel = {values, importance.values ? importances : nullptr, {}};
  RowMeanSquares rows(source, importance.columns, Encoder::kLimit);
  int64_t first_overflow = -1;

  for (size_t start = 0; start < count; start += kPanelSize) {
    const size_t length = smaller(kPanelSize, count - start), blocks = length / kSize;
    const u8* given = source + 4 * start;
    const size_t beyond = first_beyond(given, length, Encoder::kLimit);
    if (beyond < length && first_overflow < 0) first_overflow = start + beyond;
    if (beyond < kPanelSize) {  // it needs clamping, or padding
      for (size_t i = 0; i < length; ++i) store(staged, i, within(load<float>(given, i), Encoder::kLimit));
      memset(staged + 4 * length, 0, 4 * (kPanelSize - length));
      given = staged;
    }
    gather_panel(given, kSize, values);

    if (importance.values) {
      for (size_t block = 0; block < kPanelBlocks; ++block) {
        const size_t position = start + block * kSize;
        memcpy(staged + 4 * kSize * block, importance.values + 4 * (position % importance.columns), 4 * kSize);
        if (Encoder::kUsesRowMeanSquare && block < blocks) panel.row_mean_square[block] = rows.at(position);
      }
      gather_panel(staged, kSize, importances);
    }

    Encoder::encode(panel, bytes);
    scatter_panel<Type::kBlockBytes>(bytes, target + start / kSize * Type::kBlockBytes, blocks);
  }
  return first_overflow;
}

// A value overflows if it is NaN, or so large that a float16 scale would. It is clamped, and NaN becomes zero.
int64_t encode_blocks(const u8* source, int to, u8* target, size_t count, Importance importance) {
  int64_t first_overflow = -1;
  with_codec(to, [&](auto codec) {
    using Codec = decltype(codec);
    if constexpr (Codec::kEncodable && tensorsmith::is_quantised(Codec::kBlockSize)) {
      first_overflow = encode_panels<Codec>(source, target, count, importance);
    }
  });
  return first_overflow;
}

}  // namespace
