// A panel is a few blocks side by side, one in each vector lane. Code for a panel reads like scalar code for one
// block, with selects for its branches. No sum crosses lanes, so the vector's width never changes a result.
#pragma once

#include "access.h"

namespace {

#if defined(__AVX512F__)
constexpr int kPanelBlocks = 16;
#elif defined(__AVX2__)
constexpr int kPanelBlocks = 8;
#else
constexpr int kPanelBlocks = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kPanelBlocks)));
typedef i32 Ints __attribute__((vector_size(4 * kPanelBlocks)));  // also the result of a comparison
typedef u32 Words __attribute__((vector_size(4 * kPanelBlocks)));

// What an encoder is given. The arrays have a vector for each position in a block.
struct Panel {
  const Floats* values;
  const Floats* importance;  // null if there is none
  Floats row_mean_square;    // only with importance, and for the encoders that ask for it
};

TS_INLINE Floats splat(float value) { return value - Floats{}; }
TS_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
// Towards zero. The values must be in range.
TS_INLINE Ints to_ints(Floats values) { return __builtin_convertvector(values, Ints); }

TS_INLINE Floats absolute(Floats values) { return Floats(Ints(values) & 0x7FFFFFFF); }
// These keep `best` where the two are equal, or `next` is NaN.
TS_INLINE Floats larger(Floats next, Floats best) { return next > best ? next : best; }
TS_INLINE Floats lesser(Floats next, Floats best) { return next < best ? next : best; }

// Of Ints or Words.
template <class Vector, class Integer>
TS_INLINE Vector at_most(Vector values, Integer most) {
  const Vector limit = most + Vector{};
  return values < limit ? values : limit;
}
TS_INLINE Ints at_least(Ints values, int least) {
  const Ints limit = least + Ints{};
  return values > limit ? values : limit;
}

TS_INLINE Floats square_root(Floats values) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xFFFF, values);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(values);
#else
  for (int lane = 0; lane < kPanelBlocks; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
  return values;
#endif
}

TS_INLINE Floats inverse_or_zero(Floats values) { return values != 0 ? 1 / values : Floats{}; }

TS_INLINE bool any(Ints condition) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(condition));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(condition));
#else
  return condition[0] | condition[1] | condition[2] | condition[3];
#endif
}

// Adding this rounds a number below 2^22 to an integer, ties to even, and leaves that in the sum's low bits.
constexpr float kIntegerAligner = 0x1.8p23f;

// The nearest integer. For a larger number, infinity or NaN it is arbitrary, but it is what ggml gets, on any processor.
TS_INLINE Ints nearest_integer(Floats values) { return (Ints(values + kIntegerAligner) & 0x7FFFFF) - 0x400000; }

// As nearest_integer(), clamped.
TS_INLINE Floats nearest_between(Floats values, int least, int most) {
  return to_floats(at_most(at_least(nearest_integer(values), least), most));
}

// Clamped. `least` is not positive, and `most` is. What NaN gives depends on the build.
TS_INLINE Floats between(Floats values, int least, int most) {
#ifdef __AVX2__
  // As integers, which leaves the adders free: signed, the bits order the positive floats, and unsigned the negative.
  const Ints capped = at_most(Ints(values), bit_cast<i32>(float(most)));
  return least == 0 ? Floats(at_least(capped, 0)) : Floats(at_most(Words(capped), bit_cast<u32>(float(least))));
#else
  return lesser(larger(values, splat(least)), splat(most));
#endif
}

constexpr float kLargestSmall = 4e6f;

// As nearest_between() in fewer steps, for magnitudes up to kLargestSmall.
TS_INLINE Floats nearest_small_between(Floats values, int least, int most) {
  const Floats inside = between(values, least, most);
#if defined(__AVX512F__)
  return _mm512_maskz_roundscale_ps(0xFFFF, inside, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__)
  return _mm256_round_ps(inside, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return inside + kIntegerAligner - kIntegerAligner;
#endif
}

TS_INLINE Floats sum_of(const Floats* values, int count) {
  Floats sum = {};
  for (int i = 0; i < count; ++i) sum += values[i];
  return sum;
}

TS_INLINE Floats sum_of_squares(const Floats* values, int count) {
  Floats sum = {};
  for (int i = 0; i < count; ++i) sum += values[i] * values[i];
  return sum;
}

// The largest, or zero if none is above that.
TS_INLINE Floats largest_positive(const Floats* values, int count) {
  Floats largest = {};
  for (int i = 0; i < count; ++i) largest = larger(values[i], largest);
  return largest;
}

// The first of the values that are furthest from zero, with its sign.
TS_INLINE Floats peak_of(const Floats* values, int count) {
  Floats peak = {}, largest = {};
  for (int i = 0; i < count; ++i) {
    peak = absolute(values[i]) > largest ? values[i] : peak;
    largest = larger(absolute(values[i]), largest);
  }
  return peak;
}

struct Range {
  Floats lowest, highest;
};

TS_INLINE Range range_of(const Floats* values, int count) {
  Range range = {values[0], values[0]};
  for (int i = 1; i < count; ++i) range = {lesser(values[i], range.lowest), larger(values[i], range.highest)};
  return range;
}

}  // namespace
