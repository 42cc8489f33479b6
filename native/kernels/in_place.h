// Corrections that stored words need after they are read: byte order, sign and scale.
#pragma once

#include "access.h"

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

// A product of two floats is exact as a double, so both loops round once and agree.
TS_INLINE void scale_run(u8* data, size_t count, double factor, double zero) {
  const float narrow = float(factor);
  if (zero == 0 && narrow == factor) {
    for (size_t i = 0; i < count; ++i) store(data, i, load<float>(data, i) * narrow);
  } else {
    for (size_t i = 0; i < count; ++i) store(data, i, float((load<float>(data, i) - float(zero)) * factor));
  }
}

// Calls `work(data, count, block)` for each run of a row that lies in one block.
template <class Work>
TS_INLINE void for_each_run(u8* data, const tensorsmith::ScaledAxis* axes, Work work) {
  const auto planes = axes[0], rows = axes[1], columns = axes[2];
  for (size_t plane = 0; plane < planes.length; ++plane) {
    for (size_t row = 0; row < rows.length; ++row) {
      const size_t block_row = (planes.skipped + plane) / planes.block * rows.block_count() + (rows.skipped + row) / rows.block;
      size_t block = block_row * columns.block_count(), room = columns.block - columns.skipped;
      for (size_t left = columns.length; left > 0; ++block, room = columns.block) {
        const size_t count = smaller(room, left);
        // The usual sizes get loops of their own, which the compiler unrolls.
        if (count == 16) work(data, 16, block);
        else if (count == 32) work(data, 32, block);
        else if (count == 64) work(data, 64, block);
        else work(data, count, block);
        data += 4 * count;
        left -= count;
      }
    }
  }
}

void scale(u8* data, const tensorsmith::ScaledAxis* axes, const u8* scales, const u8* zeros,
           tensorsmith::Operation operation) {
  if (operation == tensorsmith::Operation::kMultiply) {
    return for_each_run(data, axes, [=](u8* run, size_t count, size_t block) __attribute__((always_inline)) {
      scale_run(run, count, load<double>(scales, block), zeros ? load<double>(zeros, block) : 0);
    });
  }
  const bool is_sum = operation == tensorsmith::Operation::kAdd;
  for_each_run(data, axes, [=](u8* run, size_t count, size_t block) {
    const float other = float(load<double>(scales, block));
    if (is_sum) {
      for (size_t i = 0; i < count; ++i) store(run, i, load<float>(run, i) + other);
    } else {
      for (size_t i = 0; i < count; ++i) store(run, i, load<float>(run, i) / other);
    }
  });
}

}  // namespace
