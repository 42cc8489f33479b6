// Loads, stores and the size of a batch, for every kernel.
#pragma once

#include <cstring>
#include <type_traits>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "../kernels.h"
#include "scalar.h"

namespace {

// Elements in a batch: a multiple of every block size.
constexpr size_t kBatch = 1024;

TS_INLINE size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

// Data from a file may have any alignment.
template <class Value>
TS_INLINE Value load(const u8* data, size_t index = 0) {
  Value value;
  memcpy(&value, data + index * sizeof value, sizeof value);
  return value;
}
template <class Value>
TS_INLINE void store(u8* data, size_t index, Value value) {
  memcpy(data + index * sizeof value, &value, sizeof value);
}

}  // namespace
