// The steps from which the decoders of quantised weights are put together.
#pragma once

#include "access.h"

namespace {

using tensorsmith::FieldOrder;

template <int kBits>
void unpack_stream(const u8* __restrict packed, u8* __restrict fields, size_t count) {
  constexpr u32 kMask = (1 << kBits) - 1;
  constexpr size_t kBytes = 8 % kBits == 0 ? 1 : kBits;  // that hold a whole number of fields
  constexpr size_t kFields = 8 * kBytes / kBits;
  using Word = std::conditional_t<kBytes == 1, u8, u64>;
  const size_t whole = count / kFields;
  for (size_t i = 0; i < whole; ++i) {
    Word word = 0;
    for (size_t byte = 0; byte < kBytes; ++byte) word |= Word(packed[i * kBytes + byte]) << 8 * byte;
    for (size_t field = 0; field < kFields; ++field) fields[i * kFields + field] = word >> kBits * field & kMask;
  }
  for (size_t i = whole * kFields; i < count; ++i) {
    const size_t byte = i * kBits / 8, shift = i * kBits % 8;
    const u32 next = shift + kBits > 8 ? packed[byte + 1] : 0;
    fields[i] = (packed[byte] | next << 8) >> shift & kMask;
  }
}

void unpack_high_first(const u8* __restrict packed, u8* __restrict fields, size_t count) {
  for (size_t i = 0; i < count / 2; ++i) {
    fields[2 * i] = packed[i] >> 4;
    fields[2 * i + 1] = packed[i] & 15;
  }
  if (count % 2) fields[count - 1] = packed[count / 2] >> 4;
}

// A word's low half has the even fields, and its high half the odd ones. `count` is a multiple of 8.
void unpack_evens_first(const u8* __restrict packed, u8* __restrict fields, size_t count) {
  for (size_t i = 0; i < count / 8; ++i) {
    const u32 word = load<u32>(packed, i);
    for (int pair = 0; pair < 4; ++pair) {
      store<u16>(fields, 4 * i + pair, u16((word >> 4 * pair & 15) | (word >> (16 + 4 * pair) & 15) << 8));
    }
  }
}

void unpack(const u8* packed, u8* fields, size_t count, int bits, FieldOrder order) {
  constexpr void (*kByWidth[])(const u8*, u8*, size_t) = {
      unpack_stream<1>, unpack_stream<2>, unpack_stream<3>, unpack_stream<4>,
      unpack_stream<5>, unpack_stream<6>, unpack_stream<7>, unpack_stream<8>,
  };
  if (order == FieldOrder::kHighFirst) return unpack_high_first(packed, fields, count);
  if (order == FieldOrder::kEvensFirst) return unpack_evens_first(packed, fields, count);
  kByWidth[bits - 1](packed, fields, count);
}

void look_up(const u8* __restrict codes, const float* __restrict table, size_t entries, u8* __restrict values,
             size_t count) {
  size_t i = 0;
#ifdef __AVX2__
  if (entries <= 16) {  // which fit in two registers
    const __m256 low = _mm256_loadu_ps(table), high = _mm256_loadu_ps(table + 8);
    for (; i + 8 <= count; i += 8) {
      const __m256i code = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<i64>(codes + i)));
      const __m256 is_high = _mm256_castsi256_ps(_mm256_slli_epi32(code, 28));
      const __m256 found =
          _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, code), _mm256_permutevar8x32_ps(high, code), is_high);
      store(values, i / 8, found);
    }
  }
#endif
  const u8 mask = entries <= 16 ? 15 : 255;
  for (; i < count; ++i) store(values, i, table[codes[i] & mask]);
}

void scale_by_group(const u8* __restrict codes, const u8* __restrict groups, const u8* __restrict scales,
                    const u8* __restrict zeros, u8* __restrict values, size_t rows, size_t columns,
                    size_t group_count) {
  constexpr size_t kRun = 32;  // columns. Unless they were reordered, these have one group
  for (size_t start = 0; start < rows * columns; start += columns) {
    for (size_t first = 0; first < columns; first += kRun) {
      const size_t end = smaller(columns, first + kRun);
      const i32 group = load<i32>(groups, first);
      i32 others = end - first < kRun;
      if (!others) {
        for (size_t i = 0; i < kRun; ++i) others |= load<i32>(groups, first + i) ^ group;
      }
      if (!others) {
        const float scale = load<float>(scales, group), zero = load<float>(zeros, group);
        for (size_t i = 0; i < kRun; ++i) store(values, start + first + i, (codes[start + first + i] - zero) * scale);
        continue;
      }
      for (size_t i = first; i < end; ++i) {
        const i32 own = load<i32>(groups, i);
        store(values, start + i, (codes[start + i] - load<float>(zeros, own)) * load<float>(scales, own));
      }
    }
    scales += sizeof(float) * group_count;
    zeros += sizeof(float) * group_count;
  }
}

}  // namespace
