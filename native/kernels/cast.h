// Casts between any two types.
#pragma once

#include "codecs.h"
#include "encode_blocks.h"

namespace {

using Encoder = bool (*)(const u8* wide, u8* stored, size_t count, bool saturate);

// Null for a quantised type, which encode_blocks() is for.
template <class Wide>
Encoder encoder_for(int type) {
  Encoder encoder = nullptr;
  with_codec(type, [&](auto codec) {
    using Codec = decltype(codec);
    if constexpr (!tensorsmith::is_quantised(Codec::kBlockSize)) encoder = &Codec::template encode<Wide>;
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

int64_t cast(int from, const u8* source, int to, u8* target, size_t count, bool saturate);

// By way of float32, a panel at a time.
int64_t cast_to_blocks(int from, const u8* source, int to, u8* target, size_t count) {
  if (from == kId_float32) return encode_blocks(source, to, target, count, {});
  alignas(64) u8 values[4 * kLargestPanel];
  int64_t first_overflow = -1;
  for (size_t start = 0; start < count; start += kLargestPanel) {
    const size_t length = smaller(kLargestPanel, count - start);
    const int64_t lost = cast(from, source + byte_offset(from, start), kId_float32, values, length, true);
    const int64_t beyond = encode_blocks(values, to, target + byte_offset(to, start), length, {});
    const int64_t first = lost < 0 || (beyond >= 0 && beyond < lost) ? beyond : lost;
    if (first >= 0 && first_overflow < 0) first_overflow = start + first;
  }
  return first_overflow;
}

int64_t cast(int from, const u8* source, int to, u8* target, size_t count, bool saturate) {
  if (tensorsmith::is_quantised(kTypes[to].block_size)) return cast_to_blocks(from, source, to, target, count);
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
