// An array's size, and that of its change from an earlier one, in one pass.
#pragma once

#include "reduce.h"

namespace {

using tensorsmith::Update;

// The general loop. Positions are counted from `start`.
Update follow_exactly(const Values& values, const Values& earlier, size_t start, size_t count) {
  Update result{};
  for (size_t i = 0; i < count; ++i) {
    const Exact now = values[i], before = earlier[i];
    if (is_nan(now)) {
      if (result.nans++ == 0) result.first_nan = start + i;
      continue;
    }
    if (!is_finite(now)) {
      if (result.infinities++ == 0) result.first_infinity = start + i;
      continue;
    }
    const double size = modulus(now.high + now.low, now.imag);
    result.squares += size * size;
    if (size > result.max_abs) result.max_abs = size;
    if (!is_finite(before)) continue;
    const double change = modulus((now.high - before.high) + (now.low - before.low), now.imag - before.imag);
    result.squared_change += change * change;
    if (change > result.max_change) result.max_change = change, result.max_change_at = start + i;
  }
  return result;
}

// The vector loop, which finds no positions. Without kMasked, its result is void unless the sums are finite.
template <class Now, class Before, bool kMasked>
Update follow_lanes(const u8* values, const u8* earlier) {
  Update result{};
  for (size_t lane = 0; lane < kLanes; lane += kWidth) {
    Doubles squares{}, max_abs{}, squared_change{}, max_change{};
    Counts nans{}, infinities{};
    for (size_t i = lane; i < kBatch; i += kLanes) {
      const Doubles now = load_doubles<Now>(values, i), before = load_doubles<Before>(earlier, i);
      Doubles size = absolute(now), change = absolute(now - before);
      if constexpr (kMasked) {
        const Counts is_number = size < __builtin_inf();
        nans -= size != size;
        infinities -= size == __builtin_inf();
        size = Doubles(Counts(size) & is_number);
        change = Doubles(Counts(change) & is_number & (absolute(before) < __builtin_inf()));
      }
      squares += size * size;
      max_abs = larger(size, max_abs);
      squared_change += change * change;
      max_change = larger(change, max_change);
    }
    add_lanes(result.nans, nans);
    add_lanes(result.infinities, infinities);
    add_lanes(result.squares, squares);
    add_lanes(result.squared_change, squared_change);
    raise_to_lanes(result.max_abs, max_abs);
    raise_to_lanes(result.max_change, max_change);
  }
  return result;
}

// After a run has diverged, every batch takes the second pass.
template <class Now, class Before>
Update follow_vectors(const u8* values, const u8* earlier) {
  const Update result = follow_lanes<Now, Before, false>(values, earlier);
  return is_finite(result.squares + result.squared_change) ? result : follow_lanes<Now, Before, true>(values, earlier);
}

Update follow_batch(const Values& a, const Values& b, size_t count) {
  if (count < kBatch || !a.is_vectorised || !b.is_vectorised) return follow_exactly(a, b, 0, count);
  const auto loop = a.is_float ? (b.is_float ? follow_vectors<float, float> : follow_vectors<float, double>)
                               : (b.is_float ? follow_vectors<double, float> : follow_vectors<double, double>);
  return loop(a.batch, b.batch);
}

Update follow(int type, const u8* stored, int earlier_type, const u8* earlier_stored, size_t count) {
  Values values(type, stored), earlier(earlier_type, earlier_stored);
  const auto seek = [&](size_t start) {
    const size_t length = smaller(kBatch, count - start);
    values.seek(start, length);
    earlier.seek(start, length);
    return length;
  };
  // Positions first name a batch, which is searched once the winner is known.
  Update total{};
  for (size_t start = 0; start < count; start += kBatch) {
    const Update batch = follow_batch(values, earlier, seek(start));
    if (batch.nans && !total.nans) total.first_nan = start;
    if (batch.infinities && !total.infinities) total.first_infinity = start;
    if (batch.max_abs > total.max_abs) total.max_abs = batch.max_abs;
    if (batch.max_change > total.max_change) total.max_change = batch.max_change, total.max_change_at = start;
    total.nans += batch.nans;
    total.infinities += batch.infinities;
    total.squares += batch.squares;
    total.squared_change += batch.squared_change;
  }
  const auto search = [&](size_t start) { return follow_exactly(values, earlier, start, seek(start)); };
  if (total.nans) total.first_nan = search(total.first_nan).first_nan;
  if (total.infinities) total.first_infinity = search(total.first_infinity).first_infinity;
  if (total.max_change > 0) total.max_change_at = search(total.max_change_at).max_change_at;
  return total;
}

}  // namespace
