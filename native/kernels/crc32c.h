// CRC-32C, which TensorFlow and tensorstore use. zlib has only the other polynomial.
#pragma once

#include "access.h"

#ifdef __SSE4_2__
#include <nmmintrin.h>
#endif

namespace {

struct CrcTable {
  uint32_t of_byte[256] = {};

  constexpr CrcTable() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0x82F63B78 : 0);
      of_byte[byte] = crc;
    }
  }
};

constexpr CrcTable kCrcTable;

uint32_t crc32c(const u8* data, size_t count) {
  uint64_t crc = 0xFFFFFFFF;
  size_t i = 0;
#ifdef __SSE4_2__
  for (uint64_t word; i + sizeof word <= count; i += sizeof word) {
    __builtin_memcpy(&word, data + i, sizeof word);
    crc = _mm_crc32_u64(crc, word);
  }
#endif
  for (; i < count; ++i) crc = kCrcTable.of_byte[(crc ^ data[i]) & 0xFF] ^ crc >> 8;
  return ~uint32_t(crc);
}

}  // namespace
