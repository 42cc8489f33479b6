// What it takes to choose some of a tensor's elements: random numbers, and counts for a radix selection.
#pragma once

#include "access.h"

namespace {

// Steele, Lea and Flood's SplitMix64, whose state at any position is one multiplication away.
void uniform(uint64_t key, uint64_t start, u8* values, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    u64 bits = key + (start + i + 1) * 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    store<float>(values, i, float(i32(bits >> 40)) * 0x1p-24f);
  }
}

// Without a branch, which would be mispredicted. `chosen` has room for a vector beyond the count.
TS_INLINE size_t choose(const u8* words, size_t count, u32 mask, u32 wanted, u32* chosen) {
  size_t i = 0, found = 0;
#ifdef __AVX512F__
  for (; i + 16 <= count; i += 16) {
    const __m512i some = load<__m512i>(words + 4 * i);
    const __mmask16 matches = _mm512_cmpeq_epi32_mask(some & _mm512_set1_epi32(mask), _mm512_set1_epi32(wanted));
    _mm512_storeu_si512(chosen + found, _mm512_mask_compress_epi32(some, matches, some));
    found += __builtin_popcount(matches);
  }
#endif
  for (; i < count; ++i) {
    chosen[found] = load<u32>(words, i);
    found += (chosen[found] & mask) == wanted;
  }
  return found;
}

void tally(const u8* words, size_t count, u32 prefix, int shift, int width, u32* counts) {
  const u32 digits = (1u << width) - 1;
  if (shift + width == 32) {
#pragma GCC unroll 8
    for (size_t i = 0; i < count; ++i) ++counts[load<u32>(words, i) >> shift];
    return;
  }
  u32 chosen[kBatch + 16];
  for (size_t start = 0; start < count; start += kBatch) {
    const size_t length = smaller(kBatch, count - start);
    const size_t found = choose(words + 4 * start, length, ~0u << (shift + width), prefix << (shift + width), chosen);
    if (width == 0) counts[0] += found;
    for (size_t i = 0; width > 0 && i < found; ++i) ++counts[chosen[i] >> shift & digits];
  }
}

}  // namespace
