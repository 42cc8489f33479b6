// Casts between any two types.
#pragma once

#include "codecs.h"

namespace {

using Encoder = bool (*)(const u8* wide, u8* stored, size_t count, bool saturate);

template <class Wide>
Encoder encoder_for(int type) {
  Encoder encoder = nullptr;
  with_codec(type, [&](auto codec) {
    using Codec = decltype(codec);
    if constexpr (Codec::kEncodable) encoder = &Codec::template encode<Wide>;
  });
  return encoder;
}

// Finds the value that overflowed in a batch, by encoding whole blocks that hold only one value.
template <class Wide>
size_t find_overflow(Encoder encode, const u8* wide, size_t count, size_t block_size) {
  alignas(64) u8 alone[kBatch * sizeof(Wide)], discarded[kBatch];
  for (size_t i = 0; i < count; ++i) {
    for (size_t j = 0; j < block_size; ++j) store<Wide>(alone, j, load<Wide>(wide, i));
    if (encode(alone, discarded, block_size, false)) return i;
  }
  return 0;
}

template <class Wide>
int64_t encode_all(Decoder<Wide>& source, int to, u8* target, size_t count, bool saturate) {
  const Encoder encode = encoder_for<Wide>(to);
  int64_t first_overflow = -1;
  for (size_t start = 0; start < count; start += kBatch) {
    const size_t length = smaller(kBatch, count - start);
    const u8* wide = source.batch(start, length);
    if (encode(wide, target + byte_offset(to, start), length, saturate) && first_overflow < 0) {
      first_overflow = start + find_overflow<Wide>(encode, wide, length, kTypes[to].block_size);
    }
  }
  return first_overflow;
}

int64_t cast(int from, const u8* source, int to, u8* target, size_t count, bool saturate) {
  int64_t first_overflow = -1;
  with_codec(from, [&](auto codec) {
    using Wide = typename decltype(codec)::Wide;
    if (std::is_same_v<Wide, float> && to == kId_float32) {
      for (size_t start = 0; start < count; start += kBatch) {
        codec.decode(source + byte_offset(from, start), target + 4 * start, smaller(kBatch, count - start));
      }
      return;
    }
    Decoder<Wide> decoder(codec, from, source);
    first_overflow = encode_all(decoder, to, target, count, saturate);
  });
  return first_overflow;
}

}  // namespace
