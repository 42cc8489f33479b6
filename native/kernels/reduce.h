// What the reducing kernels share: vectors of doubles, and an exact form for the values that don't fit one.
#pragma once

#include "codecs.h"

namespace {

#if defined(__AVX512F__)
constexpr size_t kWidth = 8;
#elif defined(__AVX2__)
constexpr size_t kWidth = 4;
#else
constexpr size_t kWidth = 2;
#endif
// Element i is summed in lane i % kLanes whatever the width, so every build rounds alike.
constexpr size_t kLanes = 8;

typedef double Doubles __attribute__((vector_size(8 * kWidth)));
typedef i64 Counts __attribute__((vector_size(8 * kWidth)));

template <class Wide>
TS_INLINE Doubles load_doubles(const u8* data, size_t index) {
  if constexpr (std::is_same_v<Wide, double>) return load<Doubles>(data + 8 * index);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtps_pd(0xFF, load<__m256>(data + 4 * index));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(load<__m128>(data + 4 * index));
#else
  return Doubles{load<float>(data, index), load<float>(data, index + 1)};
#endif
}

TS_INLINE Doubles absolute(Doubles values) { return Doubles(Counts(values) & 0x7FFFFFFFFFFFFFFF); }
// These keep `best` where `next` is NaN.
TS_INLINE Doubles larger(Doubles next, Doubles best) { return next > best ? next : best; }
TS_INLINE Doubles lesser(Doubles next, Doubles best) { return next < best ? next : best; }
TS_INLINE bool is_finite(double value) { return __builtin_fabs(value) < __builtin_inf(); }

// Adds a vector's lanes to a total, in the order of the lanes.
template <class Total, class Vector>
TS_INLINE void add_lanes(Total& total, Vector lanes) {
  for (size_t i = 0; i < kWidth; ++i) total += lanes[i];
}
TS_INLINE void raise_to_lanes(double& best, Doubles lanes) {
  for (size_t i = 0; i < kWidth; ++i) best = lanes[i] > best ? lanes[i] : best;
}

// Any element: its real part is high + low. Only a 64-bit integer needs `low`.
struct Exact {
  double high, low, imag;
};

TS_INLINE Exact exact(double value) { return {value, 0, 0}; }
TS_INLINE Exact exact(Complex value) { return {value.real, 0, value.imag}; }
TS_INLINE Exact exact(u64 value) {
  const u64 low = value >> 53 ? value & 0x7FF : 0;
  return {double(value - low), double(low), 0};
}
TS_INLINE Exact exact(i64 value) {
  const Exact size = exact(value < 0 ? 0 - u64(value) : u64(value));
  return value < 0 ? Exact{-size.high, -size.low, 0} : size;
}

TS_INLINE bool is_nan(Exact value) { return value.high != value.high || value.imag != value.imag; }
TS_INLINE bool is_finite(Exact value) { return is_finite(value.high) && is_finite(value.imag); }
TS_INLINE double modulus(double real, double imag) {
  return imag == 0 ? __builtin_fabs(real) : __builtin_hypot(real, imag);
}

// Batches of an array of any type: as floats or doubles for the vector loops, or one Exact at a time.
class Values {
 public:
  Values(int type, const u8* stored) : type_(type), stored_(stored) {
    with_codec(type, [&](auto codec) {
      using Codec = decltype(codec);
      using Wide = typename Codec::Wide;
      decode_ = Codec::kStoredWide ? nullptr : &Codec::decode;
      exact_ = [](const u8* wide, size_t index) { return exact(load<Wide>(wide, index)); };
      is_float = std::is_same_v<Wide, float>;
      is_complex = std::is_same_v<Wide, Complex>;
      is_vectorised = std::is_floating_point_v<Wide>;
    });
  }

  void seek(size_t start, size_t count) {
    batch = stored_ + byte_offset(type_, start);
    prefetch_after(batch, byte_offset(type_, count));
    if (!decode_) return;
    decode_(batch, wide_, count);
    batch = wide_;
  }

  Exact operator[](size_t index) const { return exact_(batch, index); }

  const u8* batch = nullptr;
  bool is_float = false, is_complex = false, is_vectorised = false;

 private:
  int type_;
  const u8* stored_;
  void (*decode_)(const u8*, u8*, size_t) = nullptr;
  Exact (*exact_)(const u8*, size_t) = nullptr;
  alignas(64) u8 wide_[kBatch * sizeof(Complex)];
};

}  // namespace
