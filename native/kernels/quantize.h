// Round-to-nearest quantisation of a matrix, with one symmetric scale for each block.
//
// The formulas are those of compressed-tensors, which computes in the matrix's own type. Rounding to that
// type at the same steps gives its bytes.
#pragma once

#include "codecs.h"

namespace {

using tensorsmith::Code;
using tensorsmith::Quantization;
using tensorsmith::QuantizationError;

TS_INLINE float clamped(float value, float low, float high) {
  const float raised = value < low ? low : value;
  return raised > high ? high : raised;
}

// The type of a matrix. Its values are finite here.
template <class Type, class Codec>
struct NarrowMatrix {
  using Bits = u16;
  static constexpr float kEpsilon = 1.0f / (1 << (23 - Type::kDropped));
  static constexpr Bits kInfinity = Type::kInfinity;
  static TS_INLINE float value(Bits bits) { return Type::decode(bits); }
  static TS_INLINE Bits bits(float value) { return Bits(Type::encode_in_range(value)); }
  static TS_INLINE void widen(const u8* stored, u8* wide, size_t count) { Codec::decode(stored, wide, count); }
  static TS_INLINE float rounded(float value) {
    if constexpr (Type::kDropped == 16) return Type::decode(bits(value));
    // Adding a power of two whose last place is ours makes the processor round there.
    const i32 exponent = magnitude_bits(value) & kFloatInfinity;
    const i32 place = exponent < Type::kSmallestNormal ? Type::kSmallestNormal : exponent;
    const float aligner = bit_cast<float>(place + (Type::kDropped << 23));
    return __builtin_copysignf(__builtin_fabsf(value) + aligner - aligner, value);
  }
};

struct WideMatrix {
  using Bits = u32;
  static constexpr float kEpsilon = 1.0f / (1 << 23);
  static constexpr Bits kInfinity = kFloatInfinity;
  static TS_INLINE float value(Bits bits) { return bit_cast<float>(bits); }
  static TS_INLINE Bits bits(float value) { return bit_cast<Bits>(value); }
  static TS_INLINE void widen(const u8* stored, u8* wide, size_t count) { memcpy(wide, stored, 4 * count); }
  static TS_INLINE float rounded(float value) { return value; }
};

// A code has scale(), which stores a block's scale and gives its divisor, and encode(), which gives the
// code of a quotient and sets `nearest` to what that stands for.

template <class Matrix>
TS_INLINE float plain_scale(float largest, float range, u8* scales, size_t index) {
  const float quotient = Matrix::rounded(largest / range);
  const float scale = quotient == 0 ? Matrix::kEpsilon : quotient;
  store(scales, index, Matrix::bits(scale));
  return scale;
}

template <class Matrix, int kWidth, int kOffset>
struct IntegerCode {
  static constexpr int kBits = kWidth;
  static constexpr float kHalf = 1 << (kWidth - 1);
  static TS_INLINE float scale(float largest, float, u8* scales, size_t index) {
    return plain_scale<Matrix>(largest, kHalf - 0.5f, scales, index);
  }
  static TS_INLINE u32 encode(float quotient, float& nearest) {
    constexpr float kAligner = 3 << 22;
    nearest = clamped(Matrix::rounded(quotient), -kHalf, kHalf - 1) + kAligner - kAligner;
    return i32(nearest) + kOffset;
  }
};

// Rounds to a float that has no infinity, saturating.
template <class Type>
TS_INLINE u32 encode_float(float value, float largest, float& nearest) {
  const float magnitude = __builtin_fabsf(value) > largest ? largest : __builtin_fabsf(value);
  const i32 exponent = bit_cast<i32>(magnitude) & kFloatInfinity;
  const i32 place = exponent < Type::kSmallestNormal ? Type::kSmallestNormal : exponent;
  const i32 aligner = place + (Type::kDropped << 23);
  const float sum = magnitude + bit_cast<float>(aligner);
  nearest = __builtin_copysignf(sum - bit_cast<float>(aligner), value);
  const i32 code = bit_cast<i32>(sum) - aligner + ((place - Type::kSmallestNormal) >> Type::kDropped);
  return code | sign_bit(value) << Type::kSignShift;
}

template <class Matrix>
struct Float8Code {
  static constexpr int kBits = 8;
  static TS_INLINE float scale(float largest, float, u8* scales, size_t index) {
    return plain_scale<Matrix>(largest, 448, scales, index);
  }
  static TS_INLINE u32 encode(float quotient, float& nearest) {
    return encode_float<Float8E4M3>(Matrix::rounded(quotient), 448, nearest);
  }
};

struct Float4Code {
  static constexpr int kBits = 4;
  static TS_INLINE u32 encode(float quotient, float& nearest) {
    return encode_float<Float4E2M1>(quotient + 0.0f, 6, nearest);  // the sum is never minus zero
  }
};

template <class Matrix>
struct NvFloat4Code : Float4Code {
  static TS_INLINE float scale(float largest, float global_scale, u8* scales, size_t index) {
    constexpr u8 kEpsilon = 0x20;  // 0.125
    float nearest;
    const u32 code = encode_float<Float8E4M3>(global_scale * Matrix::rounded(largest / 6), 448, nearest);
    scales[index] = code ? u8(code) : kEpsilon;
    return (code ? nearest : 0.125f) / global_scale;
  }
};

template <class Matrix>
struct MxFloat4Code : Float4Code {
  static TS_INLINE float scale(float largest, float, u8* scales, size_t index) {
    const i32 exponent = ((bit_cast<i32>(largest) + (1 << 21)) >> 23) - 2;  // a significand of 1.75 rounds up
    scales[index] = u8(exponent < 0 ? 0 : exponent);
    return Float8E8M0::decode(scales[index]);
  }
};

// Magnitudes order as their bits do, with infinity and NaN last.
template <class Bits>
TS_INLINE Bits largest_bits(const u8* data, size_t count, Bits largest) {
  for (size_t i = 0; i < count; ++i) {
    const Bits magnitude = load<Bits>(data, i) & (Bits(-1) >> 1);
    largest = magnitude > largest ? magnitude : largest;
  }
  return largest;
}

// The usual sizes get loops of their own, which the compiler unrolls.
template <class Work>
TS_INLINE void with_length(size_t length, Work work) {
  if (length == 16) return work(std::integral_constant<size_t, 16>{});
  if (length == 32) return work(std::integral_constant<size_t, 32>{});
  if (length == 128) return work(std::integral_constant<size_t, 128>{});
  work(length);
}

// In fixed lanes, so that every build adds in the same order. The batch is padded with zeros.
TS_INLINE double sum_of_squares(float* values, size_t count) {
  typedef float Lanes __attribute__((vector_size(32)));
  constexpr size_t kStep = 32;
  for (size_t i = count; i % kStep; ++i) values[i] = 0;
  Lanes sums[4] = {};
  for (size_t i = 0; i < count; i += kStep) {
    for (int j = 0; j < 4; ++j) {
      Lanes some;
      memcpy(&some, values + i + 8 * j, sizeof some);
      sums[j] += some * some;
    }
  }
  const Lanes lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return ((lanes[0] + lanes[4]) + (lanes[1] + lanes[5])) + ((lanes[2] + lanes[6]) + (lanes[3] + lanes[7]));
}

template <class Matrix, class Coder>
void encode_batch(const u8* stored, const float* __restrict divisors, u8* __restrict codes, size_t count,
                  QuantizationError& error) {
  alignas(64) float values[kBatch], differences[kBatch];
  alignas(64) u8 fields[kBatch];
  Matrix::widen(stored, reinterpret_cast<u8*>(values), count);
  u8* __restrict target = Coder::kBits == 8 ? codes : fields;
  for (size_t i = 0; i < count; ++i) {
    float nearest;
    target[i] = u8(Coder::encode(values[i] / divisors[i], nearest));
    differences[i] = nearest * divisors[i] - values[i];
  }
  if constexpr (Coder::kBits == 4) {
    for (size_t i = 0; i < count / 2; ++i) codes[i] = u8(fields[2 * i] | fields[2 * i + 1] << 4);
  }
  error.squared_error += sum_of_squares(differences, count);
  error.squares += sum_of_squares(values, count);
}

// A panel is one block high, and a batch or one block wide. It is read for its scales, and again from the cache.
template <class Matrix, class Coder>
bool quantize_panel(const Quantization& job, size_t top, size_t left, size_t width, QuantizationError& error) {
  using Bits = typename Matrix::Bits;
  const size_t bottom = smaller(job.rows, top + job.block_rows), block = job.block_columns;
  const size_t whole = width / block, blocks = (width + block - 1) / block;
  const auto start_of = [&](size_t row) { return job.matrix + sizeof(Bits) * (row * job.columns + left); };

  Bits largest[kBatch / tensorsmith::kNarrowestBlock] = {};
  for (size_t row = top; row < bottom; ++row) {
    const u8* data = start_of(row);
    with_length(block, [&](auto length) {
      for (size_t i = 0; i < whole; ++i) largest[i] = largest_bits(data + sizeof(Bits) * i * length, length, largest[i]);
    });
    if (whole < blocks) largest[whole] = largest_bits(data + sizeof(Bits) * whole * block, width % block, largest[whole]);
  }
  if (largest_bits<Bits>(reinterpret_cast<const u8*>(largest), blocks, 0) >= Matrix::kInfinity) return false;

  const size_t first_scale = top / job.block_rows * ((job.columns + block - 1) / block) + left / block;
  float scales[kBatch / tensorsmith::kNarrowestBlock];
  for (size_t i = 0; i < blocks; ++i) {
    scales[i] = Coder::scale(Matrix::value(largest[i]), job.global_scale, job.scales, first_scale + i);
  }
  alignas(64) float divisors[kBatch];
  with_length(smaller(block, kBatch), [&](auto length) {
    for (size_t i = 0; i < blocks; ++i) {
      for (size_t j = 0; j < length; ++j) divisors[i * length + j] = scales[i];
    }
  });

  for (size_t row = top; row < bottom; ++row) {
    for (size_t at = 0; at < width; at += kBatch) {
      u8* codes = job.codes + (row * job.columns + left + at) * Coder::kBits / 8;
      encode_batch<Matrix, Coder>(start_of(row) + sizeof(Bits) * at, divisors, codes, smaller(kBatch, width - at), error);
    }
  }
  return true;
}

template <class Matrix, class Coder>
QuantizationError quantize_as(const Quantization& job) {
  QuantizationError error{0, 0, true};
  const size_t block = job.block_columns, width = block > kBatch ? block : kBatch / block * block;
  for (size_t top = 0; top < job.rows && error.is_finite; top += job.block_rows) {
    for (size_t left = 0; left < job.columns && error.is_finite; left += width) {
      error.is_finite = quantize_panel<Matrix, Coder>(job, top, left, smaller(width, job.columns - left), error);
    }
  }
  return error;
}

template <class Matrix>
QuantizationError quantize_matrix(const Quantization& job) {
  switch (job.code) {
    case Code::kFloat8: return quantize_as<Matrix, Float8Code<Matrix>>(job);
    case Code::kInt8: return quantize_as<Matrix, IntegerCode<Matrix, 8, 0>>(job);
    case Code::kOffsetInt8: return quantize_as<Matrix, IntegerCode<Matrix, 8, 128>>(job);
    case Code::kOffsetInt4: return quantize_as<Matrix, IntegerCode<Matrix, 4, 8>>(job);
    case Code::kNvFloat4: return quantize_as<Matrix, NvFloat4Code<Matrix>>(job);
    default: return quantize_as<Matrix, MxFloat4Code<Matrix>>(job);
  }
}

QuantizationError quantize(int type, const Quantization& job) {
  if (type == kId_bfloat16) return quantize_matrix<NarrowMatrix<BFloat16, Narrow<BFloat16>>>(job);
  if (type == kId_float16) return quantize_matrix<NarrowMatrix<Float16, Half>>(job);
  return quantize_matrix<WideMatrix>(job);
}

double largest_magnitude(int type, const u8* data, size_t count) {
  if (type == kId_bfloat16) return BFloat16::decode(largest_bits<u16>(data, count, 0));
  if (type == kId_float16) return Float16::decode(largest_bits<u16>(data, count, 0));
  return bit_cast<float>(largest_bits<u32>(data, count, 0));
}

}  // namespace
