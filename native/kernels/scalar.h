// Conversion of one value between number types: round to nearest, ties to even, in one rounding.
//
// Each type decodes, exactly, to one of five wide types (float, double, i64, u64, Complex) and
// encodes from any of them. The code has no loops and only branches that can become selects, so
// that compilers vectorise it. It includes nothing, so that a GPU compiler can take it as it is.
//
// encode() sets `overflow` when the type has nothing near the value. It then gives the nearest
// finite value if `saturate`, and otherwise infinity, or NaN, or that finite value: the first of
// those that the type has.
#pragma once

#ifndef TS_INLINE
#define TS_INLINE inline __attribute__((always_inline))
#endif

namespace {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;

template <class Part>
struct Pair {
  Part real, imag;
};
using Complex = Pair<double>;

template <class To, class From>
TS_INLINE To bit_cast(From value) {
  union {
    From from;
    To to;
  } both{value};
  return both.to;
}

constexpr i32 kFloatInfinity = 0x7F800000;

TS_INLINE i32 magnitude_bits(float value) { return bit_cast<i32>(value) & 0x7FFFFFFF; }
TS_INLINE u32 sign_bit(float value) { return bit_cast<u32>(value) >> 31; }

TS_INLINE double magnitude_of(double value) { return bit_cast<double>(bit_cast<u64>(value) << 1 >> 1); }

// A plain conversion. A CPU keeps the top of a NaN's payload, and a GPU is made to do the same.
template <class To, class From>
TS_INLINE To converted(From value) {
#ifdef __CUDA_ARCH__
  if constexpr (From(0.5) != 0 && sizeof(From) == 8 && sizeof(To) == 4) {
    const u64 bits = bit_cast<u64>(value);
    if (value != value) return bit_cast<float>(u32(bits >> 63 << 31) | 0x7FC00000 | (u32(bits >> 29) & 0x3FFFFF));
  } else if constexpr (From(0.5) != 0 && sizeof(From) == 4 && sizeof(To) == 8) {
    const u64 bits = bit_cast<u32>(value);
    if (value != value) return bit_cast<double>(bits >> 31 << 63 | 0x7FF8ull << 48 | (bits & 0x3FFFFF) << 29);
  }
#endif
  return To(value);
}

// Rounding to odd truncates, then sets the last bit if anything was lost. Rounding that result
// to nearest at two or more bits fewer gives what a single rounding would have given.
TS_INLINE double to_odd_double(u64 value) {
  const u64 sticky = (value & 0x7FF) ? 0x800 : 0;
  return double(value >> 53 ? (value & ~0x7FFull) | sticky : value);
}
TS_INLINE double to_odd_double(i64 value) {
  return value < 0 ? -to_odd_double(0 - u64(value)) : to_odd_double(u64(value));
}
TS_INLINE float to_odd_float(float value) { return value; }
TS_INLINE float to_odd_float(double value) {
  const float nearest = converted<float>(value);
  const double back = nearest;
  const u32 rounded_away = magnitude_of(back) > magnitude_of(value);
  const u32 inexact = (back < value) | (back > value);
  return bit_cast<float>((bit_cast<u32>(nearest) - rounded_away) | inexact);
}
TS_INLINE float to_odd_float(u64 value) { return to_odd_float(to_odd_double(value)); }
TS_INLINE float to_odd_float(i64 value) { return to_odd_float(to_odd_double(value)); }

enum class Specials {
  kIeee,            // infinities and NaNs have the top exponent
  kNanOnly,         // "fn": the top magnitude is NaN
  kNanAtMinusZero,  // "fnuz": the sign bit alone is NaN
  kNone,
};

// A signed float narrower than float32.
template <class Bits, int kExponentBits, int kMantissaBits, int kBias, Specials kSpecials>
struct NarrowFloat {
  using Stored = Bits;
  using Wide = float;

  static constexpr int kSignShift = kExponentBits + kMantissaBits;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr i32 kSign = 1 << kSignShift;
  static constexpr i32 kInfinity = ((1 << kExponentBits) - 1) << kMantissaBits;
  static constexpr i32 kLargest = kSpecials == Specials::kIeee      ? kInfinity - 1
                                  : kSpecials == Specials::kNanOnly ? kSign - 2
                                                                    : kSign - 1;
  static constexpr bool kMinusZeroIsNan = kSpecials == Specials::kNanAtMinusZero;
  static constexpr i32 kRebias = (127 - kBias) << 23;
  static constexpr i32 kSmallestNormal = kRebias + (1 << 23);  // as float32 bits
  // A power of two whose last float32 place is worth one of our subnormal steps. Adding it makes
  // the processor do the rounding, and leaves the count of steps in the low bits.
  static constexpr i32 kAligner = kSmallestNormal + (kDropped << 23);

  static TS_INLINE float decode(Stored stored) {
    if constexpr (kExponentBits == 8) return bit_cast<float>(u32(stored) << 16);
    const i32 code = stored & (kSign - 1);
    const i32 normal = (code << kDropped) + kRebias;
    const i32 subnormal = bit_cast<i32>(bit_cast<float>(kAligner + code) - bit_cast<float>(kAligner));
    i32 bits = code < (1 << kMantissaBits) ? subnormal : normal;
    if constexpr (kSpecials == Specials::kIeee) {
      const i32 quiet = code > kInfinity ? 0x400000 : 0;
      bits = code >= kInfinity ? (code << kDropped) | kFloatInfinity | quiet : bits;
    } else if constexpr (kSpecials == Specials::kNanOnly) {
      bits = code > kLargest ? 0x7FC00000 : bits;
    } else if constexpr (kMinusZeroIsNan) {
      bits = i32(stored) == kSign ? 0x7FC00000 : bits;
    }
    return bit_cast<float>(u32(bits) | (u32(stored) >> kSignShift << 31));
  }

  // The code for a magnitude, which is above kLargest if that is too large or not finite.
  static TS_INLINE i32 round(i32 magnitude) {
    const u32 half = (1u << (kDropped - 1)) - 1 + ((u32(magnitude) >> kDropped) & 1);
    const i32 normal = i32((u32(magnitude) - kRebias + half) >> kDropped);
    if constexpr (kExponentBits == 8) return normal;
    const i32 subnormal = bit_cast<i32>(bit_cast<float>(magnitude) + bit_cast<float>(kAligner)) - kAligner;
    return magnitude < kSmallestNormal ? subnormal : normal;
  }

  // Much less work than encode(), and equal to it for a value whose round() is at most kLargest.
  static TS_INLINE u32 encode_in_range(float value) {
    const u32 bits = bit_cast<u32>(value);
    if constexpr (kExponentBits == 8) return (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
    const u32 code = round(magnitude_bits(value));
    return kMinusZeroIsNan && code == 0 ? 0 : code | sign_bit(value) << kSignShift;
  }

  template <class Value>
  static TS_INLINE Stored encode(Value wide, bool saturate, u32& overflow) {
    const float value = to_odd_float(wide);
    const i32 magnitude = magnitude_bits(value);
    const i32 sign = i32(sign_bit(value) << kSignShift);
    i32 code = round(magnitude);
    const bool is_nan = magnitude > kFloatInfinity;
    const bool too_large = code > kLargest;

    if constexpr (kSpecials == Specials::kIeee) {
      const bool finite = magnitude < kFloatInfinity;
      overflow |= too_large & finite;
      const i32 limit = finite ? kInfinity - saturate : kInfinity;
      // float16 keeps a NaN's payload, because the F16C instructions do.
      const i32 payload = kMantissaBits == 10 ? (magnitude >> kDropped) & 0x3FF : 0;
      code = code < limit ? code : limit;
      return Stored(sign | code | (is_nan ? (1 << (kMantissaBits - 1)) | payload : 0));
    } else if constexpr (kSpecials == Specials::kNone) {
      overflow |= too_large;
      return Stored(is_nan ? 0 : sign | (too_large ? kLargest : code));
    } else {
      overflow |= too_large & !is_nan;
      const i32 limit = is_nan ? kLargest + 1 : kLargest + 1 - saturate;
      code = code < limit ? code : limit;
      if constexpr (kMinusZeroIsNan) return Stored(code == 0 ? 0 : sign | code);
      return Stored(sign | code);
    }
  }
};

using Float16 = NarrowFloat<u16, 5, 10, 15, Specials::kIeee>;
using BFloat16 = NarrowFloat<u16, 8, 7, 127, Specials::kIeee>;
using Float8E4M3 = NarrowFloat<u8, 4, 3, 7, Specials::kNanOnly>;
using Float8E4M3Uz = NarrowFloat<u8, 4, 3, 8, Specials::kNanAtMinusZero>;
using Float8E5M2 = NarrowFloat<u8, 5, 2, 15, Specials::kIeee>;
using Float8E5M2Uz = NarrowFloat<u8, 5, 2, 16, Specials::kNanAtMinusZero>;
using Float4E2M1 = NarrowFloat<u8, 2, 1, 1, Specials::kNone>;

// The powers of two from 2^-127 to 2^127, and NaN. Zero and negative values are out of range.
struct Float8E8M0 {
  using Stored = u8;
  using Wide = float;

  static TS_INLINE float decode(u8 stored) {
    const u32 code = stored;
    return bit_cast<float>((code << 23) | (((code == 0) | (code == 255)) ? 0x400000 : 0));
  }

  template <class Value>
  static TS_INLINE u8 encode(Value wide, bool saturate, u32& overflow) {
    const float value = to_odd_float(wide);
    const i32 bits = bit_cast<i32>(value);
    const i32 magnitude = magnitude_bits(value);
    // Below 2^-126 float32 is subnormal, and the midpoint of the two smallest codes is 0x600000.
    const i32 code = magnitude < 0x600000 ? 0 : i32((u32(magnitude) + 0x400000) >> 23);
    const bool is_nan = magnitude > kFloatInfinity;
    const bool out_of_range = (bits <= 0) | (code > 254);
    overflow |= out_of_range & !is_nan;
    const i32 nearest = bits <= 0 ? 0 : 254;
    return u8(is_nan ? 255 : out_of_range ? (saturate ? nearest : 255) : code);
  }
};

template <class Native>
struct NativeFloat {
  using Stored = Native;
  using Wide = Native;

  static TS_INLINE Native decode(Native stored) { return stored; }

  template <class Value>
  static TS_INLINE Native encode(Value value, bool saturate, u32& overflow) {
    const Native rounded = converted<Native>(value);
    if constexpr (sizeof(Native) < sizeof(Value) && Value(0.5) != 0) {
      const bool too_large =
          (magnitude_bits(rounded) == kFloatInfinity) & (magnitude_of(value) <= 1.7976931348623157e308);
      overflow |= too_large;
      return bit_cast<float>(bit_cast<u32>(rounded) - u32(too_large & saturate));
    }
    return rounded;
  }
};

// Floats are truncated. A value out of range is clamped, and NaN becomes 0.
template <class Native, class WideType>
struct Integer {
  using Stored = Native;
  using Wide = WideType;

  static constexpr bool kSigned = Native(-1) < Native(0);
  static constexpr int kValueBits = 8 * sizeof(Native) - kSigned;
  static constexpr Native kHighest = Native(~0ull >> (64 - kValueBits));
  static constexpr Native kLowest = Native(~kHighest);

  static TS_INLINE Wide decode(Native stored) { return stored; }

  template <class Value>
  static TS_INLINE Native encode(Value value, bool, u32& overflow) {
    bool low, high, is_nan = false;
    if constexpr (Value(0.5) != 0) {
      is_nan = value != value;
      // Where kLowest - 1 rounds back to kLowest, the second comparison keeps kLowest itself in range.
      low = (value <= Value(kLowest) - 1) & (value < Value(kLowest));
      high = value >= 2 * Value(1ull << (kValueBits - 1));
    } else if constexpr (Value(-1) < Value(0)) {
      low = value < i64(kLowest);
      high = (value > 0) & (u64(value) > u64(kHighest));
    } else {
      low = false;
      high = value > u64(kHighest);
    }
    const bool out_of_range = low | high | is_nan;
    overflow |= out_of_range;
    const Native truncated = Native(out_of_range ? Value(0) : value);
    return low ? kLowest : high ? kHighest : truncated;
  }
};

struct Bool {
  using Stored = u8;
  using Wide = float;

  static TS_INLINE float decode(u8 stored) { return stored ? 1.0f : 0.0f; }

  template <class Value>
  static TS_INLINE u8 encode(Value value, bool, u32&) {
    return value != 0;
  }
};

template <class Part>
struct ComplexOf {
  using Stored = Pair<typename Part::Stored>;
  using Wide = Complex;

  static TS_INLINE Complex decode(Stored stored) {
    return {converted<double>(Part::decode(stored.real)), converted<double>(Part::decode(stored.imag))};
  }

  template <class Value>
  static TS_INLINE Stored encode(Value value, bool saturate, u32& overflow) {
    return {Part::encode(value, saturate, overflow), 0};
  }
};

template <class Type, class Value>
TS_INLINE typename Type::Stored encode_as(Type, Value value, bool saturate, u32& overflow) {
  return Type::encode(value, saturate, overflow);
}
// A real type can't hold an imaginary part, so one that isn't zero is an overflow.
template <class Type>
TS_INLINE typename Type::Stored encode_as(Type, Complex value, bool saturate, u32& overflow) {
  overflow |= value.imag != 0;
  return Type::encode(value.real, saturate, overflow);
}
TS_INLINE u8 encode_as(Bool, Complex value, bool, u32&) { return (value.real != 0) | (value.imag != 0); }
template <class Part>
TS_INLINE Pair<typename Part::Stored> encode_as(ComplexOf<Part>, Complex value, bool saturate, u32& overflow) {
  return {Part::encode(value.real, saturate, overflow), Part::encode(value.imag, saturate, overflow)};
}

}  // namespace
