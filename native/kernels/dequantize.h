// The steps from which the decoders of quantised weights are put together.
#pragma once

#include "codecs.h"
#include "copy.h"

namespace {

using tensorsmith::FieldOrder;
using tensorsmith::PackedColumns;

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
#if defined(__AVX512F__)
  if (entries <= 16) {  // which fit in a register
    const __m512 all = _mm512_loadu_ps(table);
    for (; i + 16 <= count; i += 16) {
      const __m512i code = _mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(codes + i));
      store(values, i / 16, _mm512_maskz_permutexvar_ps(0xFFFF, code, all));
    }
  }
#elif defined(__AVX2__)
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

constexpr size_t kOutputsAtOnce = 16, kInputsAtOnce = 64;

// One input of some neighbouring outputs. These share their group, so no lane needs a scale from elsewhere.
TS_INLINE void decode_input(const PackedColumns& job, size_t input, size_t first_output, size_t count,
                            float* __restrict values) {
  const size_t shift = input * job.bits % 32;
  const u8* words = job.words + 4 * (input * job.bits / 32 * job.pitch + first_output);
  const size_t factors = 4 * (job.groups[input] * job.pitch + first_output);
  const u8 *scales = job.scales + factors, *zeros = job.zeros + factors;
  const u32 mask = (1 << job.bits) - 1;
  const bool crosses = shift + job.bits > 32;
  const u8* next_words = crosses ? words + 4 * job.pitch : words;
  const u32 next_shift = (32 - shift) % 32, next_mask = crosses ? mask : 0;
  for (size_t i = 0; i < count; ++i) {
    const i32 code = (load<u32>(words, i) >> shift & mask) | (load<u32>(next_words, i) << next_shift & next_mask);
    values[i] = (float(code) - load<float>(zeros, i)) * load<float>(scales, i);
  }
}

// Each word of a column is in a cache line of its own, too far from the last for the processor to fetch ahead.
TS_INLINE void prefetch_words(const PackedColumns& job, size_t first_input, size_t first_output) {
  for (size_t row = first_input * job.bits / 32; row < (first_input + kInputsAtOnce) * job.bits / 32; ++row) {
    prefetch(job.words, 4 * (row * job.pitch + first_output));
    prefetch(job.words, 4 * (row * job.pitch + first_output + kOutputsAtOnce - 1));
  }
}

void decode_columns(const PackedColumns& given, u8* values) {
  const PackedColumns job = given;  // which no store can then change
  alignas(64) float tile[kInputsAtOnce][kOutputsAtOnce];
  const size_t pitch = 4 * job.inputs;
  for (size_t top = 0; top < job.outputs; top += kOutputsAtOnce) {
    for (size_t left = 0; left < job.inputs; left += kInputsAtOnce) {
      const size_t height = smaller(kOutputsAtOnce, job.outputs - top), width = smaller(kInputsAtOnce, job.inputs - left);
      u8* corner = values + top * pitch + 4 * left;
      if (height < kOutputsAtOnce || width < kInputsAtOnce) {
        for (size_t input = 0; input < width; ++input) {
          decode_input(job, left + input, top, height, tile[0]);
          for (size_t output = 0; output < height; ++output) store(corner + output * pitch, input, tile[0][output]);
        }
        continue;
      }
      prefetch_words(job, left + 2 * kInputsAtOnce, top);
      for (size_t input = 0; input < kInputsAtOnce; ++input) {
        decode_input(job, left + input, top, kOutputsAtOnce, tile[input]);
      }
      for (size_t output = 0; output < kOutputsAtOnce; output += 4) {
        for (size_t line = 0; line < 16; ++line) {
          prefetch(corner, (output + line / 4) * pitch + 4 * kInputsAtOnce + line % 4 * 64);
        }
        for (size_t input = 0; input < kInputsAtOnce; input += 4) {
          const u8* square = reinterpret_cast<const u8*>(&tile[input][output]);
          transpose_square<u32>(square, sizeof tile[0], corner + output * pitch + 4 * input, pitch);
        }
      }
    }
  }
}

}  // namespace
