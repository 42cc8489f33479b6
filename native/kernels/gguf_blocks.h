// GGUF's quantised blocks. Each comment gives a block's fields in order, with their sizes in bytes.
// Products are formed in the order of the reference, so that the float32 results have the same bits.
#pragma once

#include "access.h"

namespace {

TS_INLINE float half_at(const u8* data) { return Float16::decode(load<u16>(data)); }

// The common packing: the low halves of `count` bytes are the first values, the high halves the next.
TS_INLINE void split_nibbles(const u8* __restrict packed, u8* __restrict codes, int count) {
  for (int i = 0; i < count; ++i) {
    codes[i] = packed[i] & 15;
    codes[count + i] = packed[i] >> 4;
  }
}

// 256 two-bit values: each 32 bytes hold four runs of 32, from the lowest bits up.
TS_INLINE void split_pairs(const u8* __restrict packed, u8* __restrict codes) {
  for (int run = 0; run < 8; ++run) {
    for (int i = 0; i < 32; ++i) codes[32 * run + i] = (packed[run / 4 * 32 + i] >> (run % 4 * 2)) & 3;
  }
}

template <class Code>
TS_INLINE void put_scaled(u8* __restrict out, const Code* __restrict codes, int count, float scale, int zero = 0) {
  for (int i = 0; i < count; ++i) store(out, i, scale * float(codes[i] - zero));
}
TS_INLINE void put_shifted(u8* __restrict out, const u8* __restrict codes, int count, float scale, float shift) {
  for (int i = 0; i < count; ++i) store(out, i, scale * float(codes[i]) + shift);
}

// A derived type has decode_block(). The encoders are in block_encoders.h.
template <class Derived, size_t kSize, size_t kBytes, bool kHasEncoder = true>
struct Blocks {
  using Wide = float;
  static constexpr size_t kBlockSize = kSize, kBlockBytes = kBytes;
  static constexpr bool kEncodable = kHasEncoder, kStoredWide = false;

  static void decode(const u8* __restrict stored, u8* __restrict wide, size_t count) {
    for (size_t block = 0; block < count / kSize; ++block) Derived::decode_block(stored + block * kBytes, wide + block * kSize * 4);
  }
};

// scale 2, codes 32
struct Q8_0 : Blocks<Q8_0, 32, 34> {
  static TS_INLINE void decode_block(const u8* block, u8* out) {
    put_scaled(out, reinterpret_cast<const i8*>(block + 2), 32, half_at(block));
  }
};

// scale 2, [minimum 2], [fifth bits 4], nibbles 16
template <bool kHasMinimum, bool kHasFifthBit, int kHeader = 2 + 2 * kHasMinimum + 4 * kHasFifthBit>
struct Nibbles : Blocks<Nibbles<kHasMinimum, kHasFifthBit>, 32, kHeader + 16> {
  static TS_INLINE void decode_block(const u8* block, u8* out) {
    u8 codes[32];
    split_nibbles(block + kHeader, codes, 16);
    if constexpr (kHasFifthBit) {
      const u32 bits = load<u32>(block + kHeader - 4);
      for (int i = 0; i < 32; ++i) codes[i] |= (bits >> i & 1) << 4;
    }
    if constexpr (kHasMinimum) return put_shifted(out, codes, 32, half_at(block), half_at(block + 2));
    put_scaled(out, codes, 32, half_at(block), kHasFifthBit ? 16 : 8);
  }
};
using Q4_0 = Nibbles<false, false>;
using Q4_1 = Nibbles<true, false>;
using Q5_0 = Nibbles<false, true>;
using Q5_1 = Nibbles<true, true>;

// for each 16 values a 4-bit scale and minimum 16, two-bit codes 64, scale of scales 2, scale of minimums 2
struct Q2_K : Blocks<Q2_K, 256, 84> {
  static TS_INLINE void decode_block(const u8* block, u8* out) {
    u8 codes[256];
    split_pairs(block + 16, codes);
    const float scale = half_at(block + 80), minimum = half_at(block + 82);
    for (int group = 0; group < 16; ++group) {
      put_shifted(out + 64 * group, codes + 16 * group, 16, scale * (block[group] & 15), -(minimum * (block[group] >> 4)));
    }
  }
};

// third bits 32, two-bit codes 64, low nibbles of 16 scales 8, their top two bits 4, scale of scales 2
struct Q3_K : Blocks<Q3_K, 256, 110> {
  static TS_INLINE void decode_block(const u8* block, u8* out) {
    u8 codes[256], scales[16];
    split_pairs(block + 32, codes);
    for (int run = 0; run < 8; ++run) {
      for (int i = 0; i < 32; ++i) codes[32 * run + i] |= (block[i] >> run & 1) << 2;
    }
    split_nibbles(block + 96, scales, 8);
    const float scale = half_at(block + 108);
    for (int group = 0; group < 16; ++group) {
      const int top = block[104 + group % 4] >> (group / 4 * 2) & 3;
      put_scaled(out + 64 * group, codes + 16 * group, 16, scale * ((scales[group] | top << 4) - 32), 4);
    }
  }
};

// scale of scales 2, scale of minimums 2, for each 32 values a 6-bit scale and minimum 12, [fifth bits 32], nibbles 128
template <bool kHasFifthBit, int kHeader = 16 + 32 * kHasFifthBit>
struct GroupedNibbles : Blocks<GroupedNibbles<kHasFifthBit>, 256, kHeader + 128> {
  static TS_INLINE void decode_block(const u8* block, u8* out) {
    const float scale = half_at(block), minimum = half_at(block + 2);
    for (int group = 0; group < 8; ++group) {
      // The first four groups have six bits of a byte. The others get its top two bits, and a nibble of another.
      const u8* six = block + 4 + group % 4;
      const int times = group < 4 ? six[0] & 63 : (six[8] & 15) | (six[0] >> 6 << 4);
      const int less = group < 4 ? six[4] & 63 : (six[8] >> 4) | (six[4] >> 6 << 4);
      u8 codes[32];
      for (int i = 0; i < 32; ++i) {
        codes[i] = block[kHeader + group / 2 * 32 + i] >> (group % 2 * 4) & 15;
        if constexpr (kHasFifthBit) codes[i] |= (block[16 + i] >> group & 1) << 4;
      }
      put_shifted(out + 128 * group, codes, 32, scale * times, -(minimum * less));
    }
  }
};
using Q4_K = GroupedNibbles<false>;
using Q5_K = GroupedNibbles<true>;

// nibbles 128, top two bits 64, for each 16 values a signed scale 16, scale of scales 2
struct Q6_K : Blocks<Q6_K, 256, 210> {
  static TS_INLINE void decode_block(const u8* block, u8* out) {
    u8 codes[256], tops[256];
    split_nibbles(block, codes, 64);
    split_nibbles(block + 64, codes + 128, 64);
    split_pairs(block + 128, tops);
    for (int i = 0; i < 256; ++i) codes[i] |= tops[i] << 4;
    const float scale = half_at(block + 208);
    for (int group = 0; group < 16; ++group) {
      put_scaled(out + 64 * group, codes + 16 * group, 16, scale * i8(block[192 + group]), 32);
    }
  }
};

constexpr i8 kNonLinearLevels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr i8 kDoubledFloat4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

TS_INLINE void put_levels(u8* out, const u8* nibbles, const i8* levels, float scale) {
  u8 codes[32];
  i8 values[32];
  split_nibbles(nibbles, codes, 16);
  for (int i = 0; i < 32; ++i) values[i] = levels[codes[i]];
  put_scaled(out, values, 32, scale);
}

// scale 2, nibbles 16
struct IQ4_NL : Blocks<IQ4_NL, 32, 18> {
  static TS_INLINE void decode_block(const u8* block, u8* out) { put_levels(out, block + 2, kNonLinearLevels, half_at(block)); }
};

// scale of scales 2, top two bits of 8 scales 2, their low nibbles 4, nibbles 128
struct IQ4_XS : Blocks<IQ4_XS, 256, 136> {
  static TS_INLINE void decode_block(const u8* block, u8* out) {
    const float scale = half_at(block);
    for (int group = 0; group < 8; ++group) {
      const int times = (load<u32>(block + 4) >> 4 * group & 15) | (load<u16>(block + 2) >> 2 * group & 3) << 4;
      put_levels(out + 128 * group, block + 8 + 16 * group, kNonLinearLevels, scale * (times - 32));
    }
  }
};

// exponent 1, nibbles 16. The scale is 2^(exponent - 128), since the levels are doubled.
struct MXFP4 : Blocks<MXFP4, 32, 17, false> {
  static TS_INLINE void decode_block(const u8* block, u8* out) {
    const u32 exponent = block[0];
    put_levels(out, block + 1, kDoubledFloat4Levels, bit_cast<float>(exponent < 2 ? 0x200000u << exponent : (exponent - 1) << 23));
  }
};

}  // namespace
