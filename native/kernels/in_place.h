// Corrections that stored words need after they are read: byte order and sign.
#pragma once

#include "codecs.h"

namespace {

void swap_bytes(u8* data, size_t words, size_t width) {
  if (width == 2) {
    for (size_t i = 0; i < words; ++i) store<u16>(data, i, __builtin_bswap16(load<u16>(data, i)));
  } else if (width == 4) {
    for (size_t i = 0; i < words; ++i) store<u32>(data, i, __builtin_bswap32(load<u32>(data, i)));
  } else if (width == 8) {
    for (size_t i = 0; i < words; ++i) store<u64>(data, i, __builtin_bswap64(load<u64>(data, i)));
  }
}

void negate(u8* data, size_t count, size_t width, size_t step, bool is_float) {
  for (size_t i = 0; i < count; ++i) {
    u8* word = data + i * step;
    if (is_float) {
      word[width - 1] ^= 0x80;
      continue;
    }
    u64 value = 0;
    memcpy(&value, word, width);
    value = 0 - value;
    memcpy(word, &value, width);
  }
}

}  // namespace
