// Writing the fields of a panel's blocks. `bytes` has a vector for each byte of a block.
// Only the low eight bits of a lane count.
#pragma once

#include "panel.h"

namespace {

constexpr float kLargestHalf = 65504;

// Writes a float16, and gives what a reader will get. That is always finite.
TS_INLINE Floats put_half(Ints* bytes, Floats values) {
  values = values == values ? lesser(larger(values, splat(-kLargestHalf)), splat(kLargestHalf)) : Floats{};
  Ints halves;
#if defined(__AVX512F__)
  const __m256i packed = _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT);
  halves = Ints(_mm512_maskz_cvtepu16_epi32(0xFFFF, packed));
  values = _mm512_maskz_cvtph_ps(0xFFFF, packed);
#elif defined(__AVX2__)
  const __m128i packed = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  halves = Ints(_mm256_cvtepu16_epi32(packed));
  values = _mm256_cvtph_ps(packed);
#else
  for (int lane = 0; lane < kPanelBlocks; ++lane) {
    halves[lane] = Float16::encode_in_range(values[lane]);
    values[lane] = Float16::decode(halves[lane]);
  }
#endif
  bytes[0] = halves;
  bytes[1] = halves >> 8;
  return values;
}

// Takes `width` bits of each code, from bit `shift` up, and fills `count` bytes with them: their lowest bits
// with the first `count` codes, the bits above with the next `count`, and so on.
TS_INLINE void put_planes(Ints* bytes, int count, const Ints* codes, int shift, int width) {
  for (int i = 0; i < count; ++i) {
    Ints byte = {};
    for (int plane = 0; plane < 8 / width; ++plane) {
      byte |= (codes[plane * count + i] >> shift & ((1 << width) - 1)) << plane * width;
    }
    bytes[i] = byte;
  }
}

// As put_planes(), with neighbouring codes in one byte.
TS_INLINE void put_neighbours(Ints* bytes, int count, const Ints* codes, int shift, int width) {
  for (int i = 0; i < count; ++i) put_planes(bytes + i, 1, codes + 8 / width * i, shift, width);
}

// Two bits of each of 256 codes.
TS_INLINE void put_pairs(Ints* bytes, const Ints* codes, int shift) {
  for (int part = 0; part < 2; ++part) put_planes(bytes + 32 * part, 32, codes + 128 * part, shift, 2);
}

}  // namespace
