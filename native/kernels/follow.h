// An array's size, and that of its change from an earlier one, in one pass.
#pragma once

#include "panel.h"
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

// The loop for doubles, NaN and infinity. Like that for floats, it finds no positions.
template <class Now, class Before>
Update follow_doubles(const u8* values, const u8* earlier) {
  Update result{};
  for (size_t lane = 0; lane < kLanes; lane += kWidth) {
    Doubles squares{}, max_abs{}, squared_change{}, max_change{};
    Counts nans{}, infinities{};
    for (size_t i = lane; i < kBatch; i += kLanes) {
      const Doubles now = load_doubles<Now>(values, i), before = load_doubles<Before>(earlier, i);
      const Counts is_number = absolute(now) < __builtin_inf(), was_number = absolute(before) < __builtin_inf();
      const Doubles size = Doubles(Counts(absolute(now)) & is_number);
      const Doubles change = Doubles(Counts(absolute(now - before)) & is_number & was_number);
      nans -= now != now;
      infinities -= absolute(now) == __builtin_inf();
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

constexpr size_t kFloatLanes = 16;  // as kLanes, for floats
// Between these a square keeps its precision in a float, and a lane's sum can't overflow.
constexpr float kLeastFloat = 0x1p-40f, kLargestFloat = 0x1p40f;

// The vector that starts at an element, of floats or of bfloat16, which is a float's upper half.
template <bool kIsBfloat16>
TS_INLINE Floats load_floats(const u8* data, size_t index) {
  if constexpr (!kIsBfloat16) return load<Floats>(data + 4 * index);
#if defined(__AVX512F__)
  const Words words = Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(data + 2 * index)));
#elif defined(__AVX2__)
  const Words words = Words(_mm256_cvtepu16_epi32(load<__m128i>(data + 2 * index)));
#else
  Words words;
  for (int lane = 0; lane < kPanelBlocks; ++lane) words[lane] = load<u16>(data, index + lane);
#endif
  return Floats(words << 16);
}

// The loop for nearly all batches, which has twice the lanes. Returns false if their values need doubles.
template <bool kIsBfloat16>
bool follow_floats(const u8* values, const u8* earlier, Update& result) {
  constexpr size_t kParts = kFloatLanes / kPanelBlocks;
  Floats squares[kParts] = {}, squared_change[kParts] = {};
  Ints max_abs{}, max_change{};  // magnitudes are in the order of their bits, with NaN above all
  for (size_t i = 0; i < kBatch; i += kFloatLanes) {
    if constexpr (kIsBfloat16) prefetch(values, 2 * (kBatch + i)), prefetch(earlier, 2 * (kBatch + i));
    for (size_t part = 0; part < kParts; ++part) {
      const size_t index = i + part * kPanelBlocks;
      const Floats now = load_floats<kIsBfloat16>(values, index);
      const Floats change = now - load_floats<kIsBfloat16>(earlier, index);
      const Ints size = Ints(now) & 0x7FFFFFFF, distance = Ints(change) & 0x7FFFFFFF;
      max_abs = size > max_abs ? size : max_abs;
      max_change = distance > max_change ? distance : max_change;
      squares[part] += now * now;
      squared_change[part] += change * change;
    }
  }
  const auto largest = [](Ints lanes) {
    i32 bits = 0;
    for (size_t i = 0; i < kPanelBlocks; ++i) bits = lanes[i] > bits ? lanes[i] : bits;
    return load<float>(reinterpret_cast<const u8*>(&bits));
  };
  const auto fits = [](double size) { return size == 0 || (size >= kLeastFloat && size <= kLargestFloat); };
  const auto total = [](const Floats* parts) {
    float lanes[kFloatLanes];
    memcpy(lanes, parts, sizeof lanes);
    for (size_t half = kFloatLanes / 2; half; half /= 2) {
      for (size_t i = 0; i < half; ++i) lanes[i] += lanes[i + half];
    }
    return lanes[0];
  };
  result = {0, 0, 0, 0, total(squares), largest(max_abs), total(squared_change), largest(max_change), 0};
  return fits(result.max_abs) && fits(result.max_change);
}

Update follow_batch(const Values& a, const Values& b, size_t count) {
  if (count < kBatch || !a.is_vectorised || !b.is_vectorised) return follow_exactly(a, b, 0, count);
  if (Update result; a.is_float && b.is_float && follow_floats<false>(a.batch, b.batch, result)) return result;
  const auto loop = a.is_float ? (b.is_float ? follow_doubles<float, float> : follow_doubles<float, double>)
                               : (b.is_float ? follow_doubles<double, float> : follow_doubles<double, double>);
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
  // Most runs are saved in bfloat16, and widening it beforehand would double the work.
  const bool is_bfloat16 = type == kId_bfloat16 && earlier_type == kId_bfloat16;
  const auto follow_from = [&](size_t start) {
    const bool is_direct = is_bfloat16 && start + kBatch <= count;
    if (Update result; is_direct && follow_floats<true>(stored + 2 * start, earlier_stored + 2 * start, result)) return result;
    return follow_batch(values, earlier, seek(start));
  };
  // Positions first name a batch, which is searched once the winner is known.
  Update total{};
  for (size_t start = 0; start < count; start += kBatch) {
    const Update batch = follow_from(start);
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
