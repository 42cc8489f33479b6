// The product of two matrices. Each element is summed from its first term to its last, however the work is cut up.
#pragma once

#include "reduce.h"

namespace {

using tensorsmith::Product;

// A tile of the output stays in registers, and a panel of the right matrix in the first-level cache.
template <class Real>
class Multiplication {
 public:
  explicit Multiplication(const Product& product) : job_(product) {}

  void run() {
    for (size_t first = 0; first < job_.depth; first += kDeepest) {
      const size_t depth = smaller(kDeepest, job_.depth - first), panel_width = kDeepest / depth * kTileWidth;
      for (size_t left = 0; left < job_.columns; left += panel_width) {
        const size_t width = smaller(panel_width, job_.columns - left);
        pack(first, depth, left, width);
        size_t top = 0;
        for (; top + kTileHeight <= job_.rows; top += kTileHeight) strip<kTileHeight>(top, first, depth, left, width);
        for (; top < job_.rows; ++top) strip<1>(top, first, depth, left, width);
      }
    }
  }

 private:
  typedef Real Vector __attribute__((vector_size(sizeof(Doubles))));
  static constexpr size_t kVectors = sizeof(Vector) == 64 ? 4 : 2;  // AVX-512 has twice the registers
  static constexpr size_t kTileHeight = 4, kTileWidth = kVectors * sizeof(Vector) / sizeof(Real);
  static constexpr size_t kDeepest = 24 * 1024 / (kVectors * sizeof(Vector));

  // The rows of a matrix are often a power of two apart, and would then evict each other.
  void pack(size_t first, size_t depth, size_t left, size_t width) {
    for (size_t k = 0; k < depth; ++k) {
      const u8* row = job_.right + sizeof(Real) * ((first + k) * job_.right_pitch + left);
      for (size_t column = 0; column < width; column += kTileWidth) {
        read_row(panel_[column / kTileWidth * depth + k], row + sizeof(Real) * column, width - column);
      }
    }
  }

  static TS_INLINE void read_row(Vector (&row)[kVectors], const u8* data, size_t available) {
    Real padded[kTileWidth];
    if (available < kTileWidth) {
      memset(padded, 0, sizeof padded);
      memcpy(padded, data, sizeof(Real) * available);
      data = reinterpret_cast<const u8*>(padded);
    }
    for (size_t i = 0; i < kVectors; ++i) row[i] = load<Vector>(data, i);
  }

  static TS_INLINE void write_row(const Vector (&row)[kVectors], u8* data, size_t room) {
    u8 whole[sizeof row];
    const Vector nan = Vector{} + Real(__builtin_nanf(""));  // the same in every build
    for (size_t i = 0; i < kVectors; ++i) store<Vector>(room < kTileWidth ? whole : data, i, row[i] == row[i] ? row[i] : nan);
    if (room < kTileWidth) memcpy(data, whole, sizeof(Real) * room);
  }

  template <size_t kHeight>
  void strip(size_t top, size_t first, size_t depth, size_t left, size_t width) {
    const size_t left_pitch = job_.depth, pitch = sizeof(Real) * job_.columns;
    const u8* factors = job_.left + sizeof(Real) * (top * left_pitch + first);
    const bool continues = first > 0 || job_.accumulates;
    for (size_t column = 0; column < width; column += kTileWidth) {
      u8* corner = job_.output + top * pitch + sizeof(Real) * (left + column);
      Vector tile[kHeight][kVectors] = {};
      if (continues) {
#pragma GCC unroll 4
        for (size_t row = 0; row < kHeight; ++row) read_row(tile[row], corner + row * pitch, width - column);
      }
      const auto* panel = panel_ + column / kTileWidth * depth;
      for (size_t k = 0; k < depth; ++k) {
        for (size_t row = 0; row < kHeight; ++row) {
          const Real factor = load<Real>(factors, row * left_pitch + k);
          for (size_t i = 0; i < kVectors; ++i) tile[row][i] += factor * panel[k][i];
        }
      }
#pragma GCC unroll 4
      for (size_t row = 0; row < kHeight; ++row) write_row(tile[row], corner + row * pitch, width - column);
    }
  }

  const Product job_;
  Vector panel_[kDeepest][kVectors];
};

void multiply(const Product& product) {
  if (product.is_double) return Multiplication<double>(product).run();
  Multiplication<float>(product).run();
}

}  // namespace
