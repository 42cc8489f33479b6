// Compares two arrays of any types in one pass.
#pragma once

#include "reduce.h"

namespace {

using tensorsmith::Comparison;
using tensorsmith::Tolerance;

// The general loop. Positions are counted from `start`.
Comparison compare_exactly(const Values& left, const Values& right, size_t start, size_t count, Tolerance tolerance) {
  Comparison result{};
  for (size_t i = 0; i < count; ++i) {
    const Exact a = left[i], b = right[i];
    bool differs;
    if (is_finite(a) && is_finite(b)) {
      const double error = modulus((a.high - b.high) + (a.low - b.low), a.imag - b.imag);
      const double real_a = a.high + a.low, real_b = b.high + b.low, scale = modulus(real_b, b.imag);
      differs = error > tolerance.absolute + tolerance.relative * scale;
      if (error > result.max_abs) result.max_abs = error, result.max_abs_at = start + i;
      if (scale > 0 && error / scale > result.max_rel) result.max_rel = error / scale, result.max_rel_at = start + i;
      result.squared_error += error * error;
      result.dot += real_a * real_b + a.imag * b.imag;
      result.squares_a += real_a * real_a + a.imag * a.imag;
      result.squares_b += real_b * real_b + b.imag * b.imag;
      ++result.finite;
    } else {
      differs = is_nan(a) && is_nan(b) ? !tolerance.equal_nan : !(a.high == b.high && a.imag == b.imag);
      if (differs && is_finite(result.max_abs)) result.max_abs = __builtin_inf(), result.max_abs_at = start + i;
    }
    if (differs && result.mismatches++ == 0) result.first_mismatch = start + i;
  }
  return result;
}

template <class A, class B>
double largest_relative_error(const u8* left, const u8* right) {
  Doubles lanes{};
  for (size_t i = 0; i < kBatch; i += kWidth) {
    const Doubles a = load_doubles<A>(left, i), b = load_doubles<B>(right, i), scale = absolute(b);
    lanes = larger(Doubles(Counts(absolute(a - b) / scale) & (scale > 0)), lanes);
  }
  double largest = 0;
  raise_to_lanes(largest, lanes);
  return largest;
}

// The vector loop. It finds no positions, and its result is void unless the sums are finite.
// Dividing takes longer than all the rest, so `max_rel` is left at 0 where it can't pass `earlier_max_rel`.
template <class A, class B>
Comparison compare_finite(const u8* left, const u8* right, Tolerance tolerance, double earlier_max_rel) {
  Comparison result{};
  u64 contenders = 0;
  for (size_t lane = 0; lane < kLanes; lane += kWidth) {
    Doubles max_abs{}, squared_error{}, dot{}, squares_a{}, squares_b{};
    Counts mismatches{}, reaching{};
    for (size_t i = lane; i < kBatch; i += kLanes) {
      const Doubles a = load_doubles<A>(left, i), b = load_doubles<B>(right, i);
      // The next batch arrives while this one is worked on. Each pass asks for its own share of it.
      const size_t ahead = kBatch + (lane * kBatch + (i - lane) * kWidth) / kLanes;
      prefetch(left, ahead * sizeof(A));
      prefetch(right, ahead * sizeof(B));
      const Doubles error = absolute(a - b), scale = absolute(b);
      mismatches -= error > tolerance.absolute + tolerance.relative * scale;
      max_abs = larger(error, max_abs);
      reaching -= (error >= earlier_max_rel * scale) & (scale > 0);  // with equality, as the product is rounded
      squared_error += error * error;
      dot += a * b;
      squares_a += a * a;
      squares_b += b * b;
    }
    add_lanes(result.mismatches, mismatches);
    raise_to_lanes(result.max_abs, max_abs);
    add_lanes(contenders, reaching);
    add_lanes(result.squared_error, squared_error);
    add_lanes(result.dot, dot);
    add_lanes(result.squares_a, squares_a);
    add_lanes(result.squares_b, squares_b);
  }
  if (contenders) result.max_rel = largest_relative_error<A, B>(left, right);
  result.finite = kBatch;
  return result;
}

// The same result as compare_finite(), if the two batches have the same bytes. Otherwise returns false.
// The bytes are compared while the sum waits for its additions.
template <class Wide>
bool compare_identical(const u8* left, const u8* right, Comparison& result) {
  constexpr size_t kLine = 64 / sizeof(Wide);  // elements in a cache line
  if (memcmp(left, right, 64) != 0) return false;
  Doubles squares[kLanes / kWidth] = {};
  Counts different_bits{};
  for (size_t line = 0; line < kBatch; line += kLine) {
    prefetch(left, (kBatch + line) * sizeof(Wide));
    prefetch(right, (kBatch + line) * sizeof(Wide));
    for (size_t at = line * sizeof(Wide), part = 0; part < 64 / sizeof(Counts); ++part) {
      different_bits |= load<Counts>(left + at, part) ^ load<Counts>(right + at, part);
    }
    for (size_t part = 0; part < kLine / kWidth; ++part) {
      const Doubles value = load_doubles<Wide>(left, line + part * kWidth);
      squares[part % (kLanes / kWidth)] += value * value;
    }
  }
  for (size_t i = 0; i < kWidth; ++i) {
    if (different_bits[i]) return false;
  }
  result = {};
  for (const Doubles lanes : squares) add_lanes(result.dot, lanes);
  result.squares_a = result.squares_b = result.dot;
  result.finite = kBatch;
  return true;
}

Comparison compare_batch(const Values& a, const Values& b, size_t start, size_t count, Tolerance tolerance,
                         double earlier_max_rel) {
  if (count == kBatch && a.is_vectorised && b.is_vectorised) {
    Comparison result;
    const auto identical = a.is_float ? compare_identical<float> : compare_identical<double>;
    if (a.is_float != b.is_float || !identical(a.batch, b.batch, result)) {
      const auto loop = a.is_float ? (b.is_float ? compare_finite<float, float> : compare_finite<float, double>)
                                   : (b.is_float ? compare_finite<double, float> : compare_finite<double, double>);
      result = loop(a.batch, b.batch, tolerance, earlier_max_rel);
    }
    if (is_finite(result.squares_a + result.squares_b)) return result;
  }
  return compare_exactly(a, b, start, count, tolerance);
}

Comparison compare(int type_a, const u8* left, int type_b, const u8* right, size_t count, Tolerance tolerance) {
  Values a(type_a, left), b(type_b, right);
  const auto seek = [&](size_t start) {
    const size_t length = smaller(kBatch, count - start);
    a.seek(start, length);
    b.seek(start, length);
    return length;
  };
  // Positions first name a batch, which is searched once the winner is known.
  Comparison total{};
  for (size_t start = 0; start < count; start += kBatch) {
    const Comparison batch = compare_batch(a, b, start, seek(start), tolerance, total.max_rel);
    if (batch.mismatches && !total.mismatches) total.first_mismatch = start;
    if (batch.max_abs > total.max_abs) total.max_abs = batch.max_abs, total.max_abs_at = start;
    if (batch.max_rel > total.max_rel) total.max_rel = batch.max_rel, total.max_rel_at = start;
    total.mismatches += batch.mismatches;
    total.finite += batch.finite;
    total.squared_error += batch.squared_error;
    total.dot += batch.dot;
    total.squares_a += batch.squares_a;
    total.squares_b += batch.squares_b;
  }
  const auto search = [&](size_t start) { return compare_exactly(a, b, start, seek(start), tolerance); };
  if (total.mismatches) total.first_mismatch = search(total.first_mismatch).first_mismatch;
  if (total.max_abs > 0) total.max_abs_at = search(total.max_abs_at).max_abs_at;
  if (total.max_rel > 0) total.max_rel_at = search(total.max_rel_at).max_rel_at;
  return total;
}

}  // namespace
