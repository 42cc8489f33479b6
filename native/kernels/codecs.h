// Whole arrays to and from their wide type, and the list of all types.
// A kernel decodes one batch into the first-level cache and works on that, so that N types need
// N decoders and a few encoders each, not N * N loops.
#pragma once

#include "access.h"
#include "gguf_blocks.h"

namespace {

// A codec's decode() and encode() take at most a batch, as bytes. encode() returns whether
// any value overflowed. The quantised types have none: see encode_blocks.h.
template <class Type>
struct Plain {
  using Stored = typename Type::Stored;
  using Wide = typename Type::Wide;
  static constexpr size_t kBlockSize = 1, kBlockBytes = sizeof(Stored);
  static constexpr bool kEncodable = true;
  static constexpr bool kStoredWide = std::is_same_v<Stored, Wide>;

  static void decode(const u8* __restrict stored, u8* __restrict wide, size_t count) {
    for (size_t i = 0; i < count; ++i) store<Wide>(wide, i, Type::decode(load<Stored>(stored, i)));
  }

  template <class Value>
  static bool encode(const u8* __restrict wide, u8* __restrict stored, size_t count, bool saturate) {
    u32 overflow = 0;
    for (size_t i = 0; i < count; ++i) {
      store<Stored>(stored, i, encode_as(Type{}, load<Value>(wide, i), saturate, overflow));
    }
    return overflow;
  }
};

// Small integers decode to float, which holds them exactly and vectorises best.
template <class Native>
using SmallInteger = Plain<Integer<Native, float>>;

// Nearly every batch is all in range, so each is first encoded on that assumption.
template <class Type>
struct Narrow : Plain<Type> {
  using Stored = typename Type::Stored;

  template <class Value>
  static bool encode(const u8* __restrict wide, u8* __restrict stored, size_t count, bool saturate) {
    if constexpr (std::is_floating_point_v<Value>) {
      i32 largest = 0;
      for (size_t i = 0; i < count; ++i) {
        const float value = to_odd_float(load<Value>(wide, i));
        largest = magnitude_bits(value) > largest ? magnitude_bits(value) : largest;
        store(stored, i, Stored(Type::encode_in_range(value)));
      }
      if (Type::round(largest) <= Type::kLargest) return false;
    }
    return Plain<Type>::template encode<Value>(wide, stored, count, saturate);
  }
};

#ifdef __F16C__
struct Half : Narrow<Float16> {
  static void decode(const u8* stored, u8* wide, size_t count) {
    size_t i = 0;
    for (; i + 8 <= count; i += 8) store(wide, i / 8, _mm256_cvtph_ps(load<__m128i>(stored, i / 8)));
    Plain::decode(stored + 2 * i, wide + 4 * i, count - i);
  }

  template <class Value>
  static bool encode(const u8* wide, u8* stored, size_t count, bool saturate) {
    size_t i = 0;
    if constexpr (std::is_floating_point_v<Value>) {
      alignas(64) u8 narrowed[4 * kBatch];
      const u8* floats = wide;
      if constexpr (std::is_same_v<Value, double>) {
        for (size_t j = 0; j < count; ++j) store(narrowed, j, to_odd_float(load<double>(wide, j)));
        floats = narrowed;
      }
      __m128i largest = _mm_setzero_si128();
      for (; i + 8 <= count; i += 8) {
        const __m128i halves = _mm256_cvtps_ph(load<__m256>(floats, i / 8), _MM_FROUND_TO_NEAREST_INT);
        largest = _mm_max_epi16(largest, _mm_and_si128(halves, _mm_set1_epi16(0x7FFF)));
        store(stored, i / 8, halves);
      }
      // Only the general loop can tell an overflow from an infinity that was already there.
      if (_mm_movemask_epi8(_mm_cmpgt_epi16(largest, _mm_set1_epi16(Float16::kLargest)))) i = 0;
    }
    return Plain::encode<Value>(wide + sizeof(Value) * i, stored + 2 * i, count - i, saturate);
  }
};

// A float8 is a float16 with its bits moved up and its value scaled, apart from the special values.
template <class Type>
struct Quarter : Narrow<Type> {
  static void decode(const u8* stored, u8* wide, size_t count) {
    constexpr int kShift = Type::kDropped - Float16::kDropped;
    const __m256 scale = _mm256_set1_ps(bit_cast<float>((127 << 23) + Type::kRebias - Float16::kRebias));
    __m128i largest = _mm_setzero_si128(), lowest = _mm_setzero_si128();
    size_t i = 0;
    for (; i + 16 <= count; i += 16) {
      const __m128i codes = load<__m128i>(stored + i);
      largest = _mm_max_epu8(largest, _mm_and_si128(codes, _mm_set1_epi8(0x7F)));
      lowest = _mm_min_epi8(lowest, codes);
      const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), kShift);
      const __m256i halves = _mm256_and_si256(moved, _mm256_set1_epi16(i16(0x8000 | 0x7F << kShift)));
      store(wide, i / 8, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * scale);
      store(wide, i / 8 + 1, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * scale);
    }
    constexpr int kLargestAsHalf = Float16::kLargest >> kShift;
    const __m128i most = _mm_set1_epi8(i8(Type::kLargest < kLargestAsHalf ? Type::kLargest : kLargestAsHalf));
    const bool minus_zero = _mm_movemask_epi8(_mm_cmpeq_epi8(lowest, _mm_set1_epi8(-128)));
    if (_mm_movemask_epi8(_mm_cmpgt_epi8(largest, most)) || (Type::kMinusZeroIsNan && minus_zero)) i = 0;
    Plain<Type>::decode(stored + i, wide + 4 * i, count - i);
  }
};
#else
using Half = Narrow<Float16>;
template <class Type>
using Quarter = Narrow<Type>;
#endif

// Two values a byte, the first in the low four bits.
struct PackedFloat4 {
  using Wide = float;
  static constexpr size_t kBlockSize = 2, kBlockBytes = 1;
  static constexpr bool kEncodable = true, kStoredWide = false;

  static void decode(const u8* __restrict stored, u8* __restrict wide, size_t count) {
    u8 codes[kBatch];
    for (size_t i = 0; i < count / 2; ++i) {
      codes[2 * i] = stored[i] & 15;
      codes[2 * i + 1] = stored[i] >> 4;
    }
    Plain<Float4E2M1>::decode(codes, wide, count);
  }

  template <class Value>
  static bool encode(const u8* __restrict wide, u8* __restrict stored, size_t count, bool saturate) {
    u8 codes[kBatch];
    const bool overflow = Narrow<Float4E2M1>::encode<Value>(wide, codes, count, saturate);
    for (size_t i = 0; i < count / 2; ++i) stored[i] = u8(codes[2 * i] | codes[2 * i + 1] << 4);
    return overflow;
  }
};

// The names are those of DType in Python.
#define TS_FOR_EACH_TYPE(X)                            \
  X(bool, Plain<Bool>)                                 \
  X(int8, SmallInteger<i8>)                            \
  X(int16, SmallInteger<i16>)                          \
  X(int32, Plain<Integer<i32, double>>)                \
  X(int64, Plain<Integer<i64, i64>>)                   \
  X(uint8, SmallInteger<u8>)                           \
  X(uint16, SmallInteger<u16>)                         \
  X(uint32, Plain<Integer<u32, double>>)               \
  X(uint64, Plain<Integer<u64, u64>>)                  \
  X(float64, Plain<NativeFloat<double>>)               \
  X(float32, Plain<NativeFloat<float>>)                \
  X(float16, Half)                                     \
  X(bfloat16, Narrow<BFloat16>)                        \
  X(float8_e4m3fn, Quarter<Float8E4M3>)                \
  X(float8_e4m3fnuz, Quarter<Float8E4M3Uz>)            \
  X(float8_e5m2, Quarter<Float8E5M2>)                  \
  X(float8_e5m2fnuz, Quarter<Float8E5M2Uz>)            \
  X(float8_e8m0fnu, Plain<Float8E8M0>)                 \
  X(float4_e2m1fn, PackedFloat4)                       \
  X(complex32, Plain<ComplexOf<Float16>>)              \
  X(complex64, Plain<ComplexOf<NativeFloat<float>>>)   \
  X(complex128, Plain<ComplexOf<NativeFloat<double>>>) \
  X(q4_0, Q4_0)                                        \
  X(q4_1, Q4_1)                                        \
  X(q5_0, Q5_0)                                        \
  X(q5_1, Q5_1)                                        \
  X(q8_0, Q8_0)                                        \
  X(q2_k, Q2_K)                                        \
  X(q3_k, Q3_K)                                        \
  X(q4_k, Q4_K)                                        \
  X(q5_k, Q5_K)                                        \
  X(q6_k, Q6_K)                                        \
  X(iq4_nl, IQ4_NL)                                    \
  X(iq4_xs, IQ4_XS)                                    \
  X(mxfp4, MXFP4)

#define TS_TYPE_INFO(name, ...) {#name, __VA_ARGS__::kBlockSize, __VA_ARGS__::kBlockBytes, __VA_ARGS__::kEncodable},
constexpr tensorsmith::TypeInfo kTypes[] = {TS_FOR_EACH_TYPE(TS_TYPE_INFO)};

#define TS_TYPE_ID(name, ...) kId_##name,
enum TypeId { TS_FOR_EACH_TYPE(TS_TYPE_ID) kTypeCount };

// Calls `visit` with the codec of a type.
template <class Visitor>
void with_codec(int type, Visitor visit) {
#define TS_TYPE_CASE(name, ...) \
  case kId_##name:              \
    return visit(__VA_ARGS__{});
  switch (type) { TS_FOR_EACH_TYPE(TS_TYPE_CASE) }
}

TS_INLINE size_t byte_offset(int type, size_t elements) {
  return elements / kTypes[type].block_size * kTypes[type].block_bytes;
}

// Past the end of the data this is harmless.
TS_INLINE void prefetch(const u8* data, size_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + offset));
}

// A batch is about a page long, and the processor doesn't fetch ahead across pages by itself.
TS_INLINE void prefetch_after(const u8* batch, size_t size) {
  for (size_t byte = 0; byte < 1024; byte += 64) prefetch(batch, size + byte);
}

// Gives batches of a stored array as `Wide` values, in place where they are stored as such.
template <class Wide>
class Decoder {
 public:
  template <class Codec>
  Decoder(Codec, int type, const u8* stored)
      : decode_(Codec::kStoredWide ? nullptr : &Codec::decode), type_(type), stored_(stored) {}

  const u8* batch(size_t start, size_t count) {
    const u8* stored = stored_ + byte_offset(type_, start);
    prefetch_after(stored, byte_offset(type_, count));
    if (!decode_) return stored;
    decode_(stored, wide_, count);
    return wide_;
  }

 private:
  void (*decode_)(const u8*, u8*, size_t);
  int type_;
  const u8* stored_;
  alignas(64) u8 wide_[kBatch * sizeof(Wide)];
};

}  // namespace
