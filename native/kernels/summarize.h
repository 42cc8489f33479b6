// Statistics of an array of any type, in one pass. A complex number counts as its modulus.
#pragma once

#include "reduce.h"

namespace {

using tensorsmith::Summary;

constexpr Summary kEmptySummary = {0, 0, 0, 0, {__builtin_inf(), 0}, {-__builtin_inf(), 0}, 0, 0};

TS_INLINE bool is_below(const double (&a)[2], const double (&b)[2]) {
  return a[0] < b[0] || (a[0] == b[0] && a[1] < b[1]);
}

// Squared deviations are kept about each part's own mean, so a large mean costs no accuracy.
TS_INLINE void absorb(Summary& total, const Summary& part) {
  total.zeros += part.zeros;
  total.nans += part.nans;
  total.infinities += part.infinities;
  if (!part.finite) return;
  if (is_below(part.min, total.min)) memcpy(total.min, part.min, sizeof part.min);
  if (is_below(total.max, part.max)) memcpy(total.max, part.max, sizeof part.max);
  const double shift = part.mean - total.mean, share = double(part.finite) / double(total.finite + part.finite);
  total.deviations += part.deviations + (total.finite ? shift * shift * share * double(total.finite) : 0);
  total.mean += shift * share;
  total.finite += part.finite;
}

TS_INLINE Exact as_real(Exact value, bool is_complex) {
  return is_complex ? Exact{is_nan(value) ? __builtin_nan("") : modulus(value.high, value.imag), 0, 0} : value;
}

Summary summarize_exactly(const Values& values, size_t count) {
  Summary total = kEmptySummary;
  for (size_t i = 0; i < count; ++i) {
    const Exact x = as_real(values[i], values.is_complex);
    if (is_finite(x)) {
      absorb(total, {1, x.high == 0, 0, 0, {x.high, x.low}, {x.high, x.low}, x.high + x.low, 0});
    } else {
      ++(is_nan(x) ? total.nans : total.infinities);
    }
  }
  return total;
}

// The result is void unless its mean is finite.
template <class Wide>
Summary summarize_finite(const u8* values) {
  constexpr size_t kParts = kLanes / kWidth;
  Doubles sums[kParts] = {}, deviations[kParts] = {}, lowest[kParts], highest[kParts];
  Counts zeros{};
  for (size_t part = 0; part < kParts; ++part) lowest[part] = highest[part] = load_doubles<Wide>(values, 0);
  for (size_t i = 0; i < kBatch; i += kLanes) {
    for (size_t part = 0; part < kParts; ++part) {
      const Doubles x = load_doubles<Wide>(values, i + part * kWidth);
      sums[part] += x;
      lowest[part] = lesser(x, lowest[part]);
      highest[part] = larger(x, highest[part]);
      zeros -= x == 0;
    }
  }
  Summary result = kEmptySummary;
  double negated_min = -result.min[0];
  for (size_t part = 0; part < kParts; ++part) {
    add_lanes(result.mean, sums[part]);
    raise_to_lanes(negated_min, -lowest[part]);
    raise_to_lanes(result.max[0], highest[part]);
  }
  result.min[0] = -negated_min;
  result.mean /= kBatch;
  for (size_t i = 0; i < kBatch; i += kLanes) {
    for (size_t part = 0; part < kParts; ++part) {
      const Doubles deviation = load_doubles<Wide>(values, i + part * kWidth) - result.mean;
      deviations[part] += deviation * deviation;
    }
  }
  for (const Doubles lanes : deviations) add_lanes(result.deviations, lanes);
  add_lanes(result.zeros, zeros);
  result.finite = kBatch;
  return result;
}

Summary summarize(int type, const u8* stored, size_t count) {
  Values values(type, stored);
  Summary total = kEmptySummary;
  for (size_t start = 0; start < count; start += kBatch) {
    const size_t length = smaller(kBatch, count - start);
    values.seek(start, length);
    if (length == kBatch && values.is_vectorised) {
      const Summary batch = values.is_float ? summarize_finite<float>(values.batch) : summarize_finite<double>(values.batch);
      if (is_finite(batch.mean)) {
        absorb(total, batch);
        continue;
      }
    }
    absorb(total, summarize_exactly(values, length));
  }
  return total;
}

void histogram(int type, const u8* stored, size_t count, double low, double high, uint64_t* counts, size_t bins) {
  Values values(type, stored);
  // Halved, so that the range of float64 itself doesn't overflow.
  const double scale = high > low ? bins / (high / 2 - low / 2) : 0;
  for (size_t start = 0; start < count; start += kBatch) {
    const size_t length = smaller(kBatch, count - start);
    values.seek(start, length);
    for (size_t i = 0; i < length; ++i) {
      const double x = values.is_float ? load<float>(values.batch, i) : as_real(values[i], values.is_complex).high;
      const double place = (x / 2 - low / 2) * scale;
      if (is_finite(x)) ++counts[place >= bins ? bins - 1 : place > 0 ? size_t(i64(place)) : 0];
    }
  }
}

}  // namespace
