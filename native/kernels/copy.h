// The strided copy. Axes are simplified first; what is left is a set of runs or of transposes.
#pragma once

#include "access.h"

namespace {

using tensorsmith::Axis;

TS_INLINE int64_t distance(int64_t stride) { return stride < 0 ? -stride : stride; }

// Orders axes by falling target stride, drops those of length 1 and merges neighbours that step
// as one. Returns the new rank.
int simplify(const Axis* axes, int rank, Axis* simple) {
  int sorted = 0;
  for (int i = 0; i < rank; ++i) {
    if (axes[i].length == 1) continue;
    int at = sorted++;
    for (; at > 0 && distance(simple[at - 1].target_stride) < distance(axes[i].target_stride); --at) {
      simple[at] = simple[at - 1];
    }
    simple[at] = axes[i];
  }
  int merged = 0;
  for (int i = 0; i < sorted; ++i) {
    Axis axis = simple[i];
    if (merged > 0 && simple[merged - 1].source_stride == axis.source_stride * axis.length &&
        simple[merged - 1].target_stride == axis.target_stride * axis.length) {
      axis.length *= simple[--merged].length;
    }
    simple[merged++] = axis;
  }
  return merged;
}

template <class Body>
void for_each_position(const u8* source, u8* target, const Axis* axes, int rank, const Body& body) {
  if (rank == 0) return body(source, target);
  for (int64_t i = 0; i < axes->length; ++i) {
    for_each_position(source + i * axes->source_stride, target + i * axes->target_stride, axes + 1, rank - 1, body);
  }
}

template <class Item>
void copy_line(const u8* __restrict source, u8* __restrict target, Axis axis) {
  if (axis.source_stride == 0 && axis.target_stride == sizeof(Item)) {
    const Item value = load<Item>(source);
    for (int64_t i = 0; i < axis.length; ++i) store(target, i, value);
    return;
  }
  for (int64_t i = 0; i < axis.length; ++i) {
    store(target + i * axis.target_stride, 0, load<Item>(source + i * axis.source_stride));
  }
}

// Transposes a square with `kSideBytes` a side in registers. Each round interleaves the first half
// of the lines with the second, and log2(side) such rounds are a transpose.
template <class Item, int kSideBytes = 16>
TS_INLINE void transpose_square(const u8* source, int64_t source_pitch, u8* target, int64_t target_pitch) {
  constexpr int kSide = kSideBytes / sizeof(Item);
  typedef Item Line __attribute__((vector_size(kSideBytes)));
  Line lines[kSide], mixed[kSide];
  for (int i = 0; i < kSide; ++i) lines[i] = load<Line>(source + i * source_pitch);
#pragma GCC unroll 4
  for (int round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      const Line a = lines[i], b = lines[i + kSide / 2];
#ifdef __clang__
#pragma unroll
      for (int lane = 0; lane < kSide; ++lane) {
        mixed[2 * i][lane] = (lane % 2 ? b : a)[lane / 2];
        mixed[2 * i + 1][lane] = (lane % 2 ? b : a)[lane / 2 + kSide / 2];
      }
#else
      Line picks{};
#pragma GCC unroll 16
      for (int lane = 0; lane < kSide; ++lane) picks[lane] = lane / 2 + lane % 2 * kSide;
      mixed[2 * i] = __builtin_shuffle(a, b, picks);
      mixed[2 * i + 1] = __builtin_shuffle(a, b, picks + kSide / 2);
#endif
    }
    for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
  }
  for (int i = 0; i < kSide; ++i) store(target + i * target_pitch, 0, lines[i]);
}

// Interleaves a few planes, such as the three colours of an image.
template <class Item, int kPlanes>
void interleave(const u8* __restrict source, int64_t plane_pitch, u8* __restrict target, int64_t length) {
  for (int64_t i = 0; i < length; ++i) {
    for (int plane = 0; plane < kPlanes; ++plane) {
      store(target, i * kPlanes + plane, load<Item>(source + plane * plane_pitch, i));
    }
  }
}

// Writes whole cache lines without first reading them, and without evicting the source.
TS_INLINE void copy_past_cache(u8* target, const u8* source, size_t size) {
#ifdef __SSE2__
  if ((reinterpret_cast<uintptr_t>(target) | size) % 64 == 0) {
    for (size_t i = 0; i < size / 16; ++i) _mm_stream_si128(reinterpret_cast<__m128i*>(target) + i, load<__m128i>(source, i));
    return;
  }
#endif
  memcpy(target, source, size);
}

// Copies a plane whose source is dense along `down` and whose target is dense along `across`.
// A tile passes through a buffer, so that both sides see whole cache lines even when their
// pitch is a power of two, which would put a column's lines in one set of the cache.
template <class Item>
void transpose(const u8* source, u8* target, Axis down, Axis across) {
  constexpr int64_t kItem = sizeof(Item), kSide = 16 / kItem;
  constexpr int64_t kTileHeight = 64, kTileWidth = 512 / kItem, kPitch = kTileWidth * kItem + 16;
  if (down.target_stride == across.length * kItem && across.length <= 4) {
    const auto planes = across.length == 2 ? interleave<Item, 2> : across.length == 3 ? interleave<Item, 3> : interleave<Item, 4>;
    return planes(source, across.source_stride, target, down.length);
  }
  const bool outgrows_cache = down.length * across.length * kItem >= 4 << 20;
  alignas(64) u8 tile[kTileHeight * kPitch];
  for (int64_t left = 0; left < across.length; left += kTileWidth) {
    const int64_t width = smaller(kTileWidth, across.length - left), square_width = width - width % kSide;
    for (int64_t top = 0; top < down.length; top += kTileHeight) {
      const int64_t height = smaller(kTileHeight, down.length - top), square_height = height - height % kSide;
      const u8* corner = source + top * kItem + left * across.source_stride;
      for (int64_t x = 0; x < square_width; x += kSide) {
        for (int64_t y = 0; y < square_height; y += kSide) {
          transpose_square<Item>(corner + y * kItem + x * across.source_stride, across.source_stride,
                                 tile + y * kPitch + x * kItem, kPitch);
        }
      }
      for (int64_t y = 0; y < height; ++y) {
        for (int64_t x = y < square_height ? square_width : 0; x < width; ++x) {
          store(tile + y * kPitch, x, load<Item>(corner + x * across.source_stride, y));
        }
        u8* row = target + (top + y) * down.target_stride + left * kItem;
        if (outgrows_cache) {
          copy_past_cache(row, tile + y * kPitch, width * kItem);
        } else {
          memcpy(row, tile + y * kPitch, width * kItem);
        }
      }
    }
  }
#ifdef __SSE2__
  if (outgrows_cache) _mm_sfence();
#endif
}

template <class Item>
void copy_items(const u8* source, u8* target, Axis* axes, int rank) {
  const Axis across = axes[--rank];
  if (across.target_stride == sizeof(Item) && distance(across.source_stride) > int64_t{sizeof(Item)}) {
    for (int i = 0; i < rank; ++i) {
      if (axes[i].source_stride != sizeof(Item)) continue;
      const Axis down = axes[i];
      for (; i + 1 < rank; ++i) axes[i] = axes[i + 1];
      return for_each_position(source, target, axes, rank - 1,
                               [&](const u8* from, u8* to) { transpose<Item>(from, to, down, across); });
    }
  }
  for_each_position(source, target, axes, rank, [&](const u8* from, u8* to) { copy_line<Item>(from, to, across); });
}

void copy(const u8* source, u8* target, const Axis* given_axes, int given_rank, size_t item_bytes) {
  Axis axes[tensorsmith::kMaxRank];
  int rank = simplify(given_axes, given_rank, axes);
  // A run that is dense on both sides is one larger item.
  if (rank > 0 && axes[rank - 1].source_stride == int64_t(item_bytes) &&
      axes[rank - 1].target_stride == int64_t(item_bytes)) {
    item_bytes *= axes[--rank].length;
  }
  switch (rank > 0 ? item_bytes : 0) {
    case 1: return copy_items<u8>(source, target, axes, rank);
    case 2: return copy_items<u16>(source, target, axes, rank);
    case 4: return copy_items<u32>(source, target, axes, rank);
    case 8: return copy_items<u64>(source, target, axes, rank);
    default:
      for_each_position(source, target, axes, rank, [&](const u8* from, u8* to) { memcpy(to, from, item_bytes); });
  }
}

}  // namespace
