// The searches that choose a scale, and codes, for a group of values in each block of a panel.
//
// The algorithms are those of ggml (github.com/ggml-org/ggml, MIT licence), and the results must have the same bits.
// So the order of every float32 sum and product matters, as does which of two equal candidates wins.
#pragma once

#include "gguf_blocks.h"
#include "panel.h"

namespace {

constexpr float kNegligible = 1e-15f;  // a group with nothing as large has a scale of zero

// The weighted least-squares fit of value = scale * code.
struct ScaleFit {
  Floats cross = {};    // the sum of weight * value * code
  Floats squares = {};  // the sum of weight * code * code

  TS_INLINE ScaleFit with(Floats weight, Floats value, Floats code) const {
    return {cross + weight * value * code, squares + weight * code * code};
  }
  TS_INLINE ScaleFit without(Floats weight, Floats value, Floats code) const {
    return {cross - weight * value * code, squares - weight * code * code};
  }
  TS_INLINE Floats scale() const { return squares > 0 ? cross / squares : Floats{}; }
};

// The best of several fits to the same values.
struct BestScale {
  Floats scale;
  Floats gain;  // what the fit takes off the squared error

  TS_INLINE explicit BestScale(ScaleFit first) : scale(first.scale()), gain(scale * first.cross) {}

  // Gives the lanes in which it is better.
  TS_INLINE Ints consider(ScaleFit fit) {
    const Ints is_better = (fit.squares > 0) & (fit.cross * fit.cross > gain * fit.squares);
    const Floats its_scale = fit.cross / fit.squares;
    scale = is_better ? its_scale : scale;
    gain = is_better ? its_scale * fit.cross : gain;
    return is_better;
  }
};

// value = scale * code, with codes from -kHalf to kHalf - 1. Tries 19 places near -kHalf for the peak.
template <int kCount, int kHalf>
Floats search_signed(const Floats* values, const Floats* weights, Floats* codes) {
  const Floats peak = peak_of(values, kCount);
  const auto code_of = [&](Floats steps) { return nearest_small_between(steps, -kHalf, kHalf - 1); };
  Floats weighted[kCount];
  for (int i = 0; i < kCount; ++i) weighted[i] = weights[i] * values[i];

  // In three stages, so that the long loop never waits for a division.
  constexpr int kTrials = 19, kMiddle = 9;
  Floats inverses[kTrials];
  for (int trial = 0; trial < kTrials; ++trial) inverses[trial] = -(kHalf + 0.1f * (trial - kMiddle)) / peak;

  ScaleFit fits[kTrials];
  for (int trial = 0; trial < kTrials; ++trial) {
    ScaleFit fit;
#pragma GCC unroll 4  // unrolled in full, GCC moves the sums to the end, where nothing overlaps them
    for (int i = 0; i < kCount; ++i) {
      const Floats code = code_of(inverses[trial] * values[i]);
      fit = {fit.cross + weighted[i] * code, fit.squares + weights[i] * code * code};
    }
    fits[trial] = fit;
  }

  Floats best_inverse = inverses[kMiddle];
  BestScale best(fits[kMiddle]);
  for (int trial = 0; trial < kTrials; ++trial) {
    if (trial != kMiddle) best_inverse = best.consider(fits[trial]) ? inverses[trial] : best_inverse;
  }

  const Ints is_negligible = absolute(peak) < kNegligible;
  for (int i = 0; i < kCount; ++i) codes[i] = is_negligible ? splat(-kHalf) : code_of(best_inverse * values[i]);
  return is_negligible ? Floats{} : best.scale;
}

// Gives `choice(k)`, where level k is the nearest of the non-linear ones. A tie goes to the higher.
template <class Vector, class Choice>
TS_INLINE Vector at_nearest_level(Floats steps, Choice choice) {
  Vector chosen = choice(15) - Vector{};
#pragma GCC unroll 15
  for (int k = 14; k >= 0; --k) {
    const float midpoint = (kNonLinearLevels[k] + kNonLinearLevels[k + 1]) / 2.0f;
    chosen = steps < midpoint ? choice(k) - Vector{} : chosen;
  }
  return chosen;
}
TS_INLINE Floats nearest_level(Floats steps) {
  return at_nearest_level<Floats>(steps, [](int k) { return float(kNonLinearLevels[k]); });
}
TS_INLINE Ints nearest_level_code(Floats steps) {
  return at_nearest_level<Ints>(steps, [](int k) { return k; });
}

// value = scale * level, for 32 values. Tries the peak at the top end, and then at 15 places near the lowest level.
Floats search_levels(const Floats* values, const Floats* weights) {
  constexpr float kLowest = kNonLinearLevels[0];
  const Floats peak = peak_of(values, 32);
  const auto fit_with = [&](Floats inverse) {
    ScaleFit fit;
    for (int i = 0; i < 32; ++i) {
      const Floats level = nearest_level(inverse * values[i]);
      fit.cross += weights[i] * level * values[i];  // not the order of ScaleFit::with
      fit.squares += weights[i] * level * level;
    }
    return fit;
  };

  BestScale best(fit_with(1 / (peak / -kLowest)));
  for (int shift = -7; shift <= 7; ++shift) best.consider(fit_with((kLowest + shift) / peak));
  return absolute(peak) < kNegligible ? Floats{} : best.scale;
}

// value = scale * code + offset. A search never gives a positive offset.
struct Affine {
  Floats scale, offset;
};

// The candidates of a search: trial k spreads the values over `first + k * step + kMost` steps.
struct Trials {
  float first, step;
  int count;
};
constexpr Trials kFewTrials = {-0.5f, 0.1f, 16}, kMoreTrials = {-1.0f, 0.1f, 21}, kFineTrials = {-0.9f, 0.05f, 37};

enum class Loss { kSquared, kAbsolute };

// The search in one group, for codes from 0 to kMost. Each trial rounds the values, and fits a line to those codes.
template <int kCount, int kMost, Loss kLoss>
class AffineSearch {
 public:
  // Proposes the line through the extremes. `codes` is working space until the end.
  TS_INLINE void start(const Floats* values, const Floats* weights, Floats* codes) {
    values_ = values;
    weights_ = weights;
    codes_ = codes;
    range_ = range_of(values, kCount);
    total_weight_ = weights[0];
    total_value_ = weights[0] * values[0];
    for (int i = 1; i < kCount; ++i) {
      total_weight_ += weights[i];
      total_value_ += weights[i] * values[i];
    }
    const Floats offset = lesser(Floats{}, range_.lowest);
    const Floats inverse = float(kMost) / (range_.highest - offset);
    is_flat_ = range_.highest == offset;
    best_ = proposed_ = {{1 / inverse, offset}, inverse, offset};
    round_as(proposed_);
  }

  // Proposes the line for the codes that the values get when they are spread over so many steps.
  TS_INLINE void propose(float steps) {
    const Floats origin = best_.line.offset, inverse = steps / (range_.highest - origin);
    const Floats reach = larger(absolute(range_.highest - origin), absolute(range_.lowest - origin)) * absolute(inverse);
    const bool is_small = !any(~((reach < kLargestSmall) | is_flat_));
    const auto [total_code, squares, cross] = __builtin_expect(is_small, true) ? round_and_sum<true>(inverse, origin)
                                                                               : round_and_sum<false>(inverse, origin);
    const Floats determinant = total_weight_ * squares - total_code * total_code;
    const Floats offset = (squares * total_value_ - total_code * cross) / determinant;
    // A positive offset gives way to the best line through zero.
    const Floats dividend = offset > 0 ? cross : total_weight_ * cross - total_value_ * total_code;
    const Floats scale = dividend / (offset > 0 ? squares : determinant);
    proposed_ = {{scale, lesser(Floats{}, offset)}, inverse, origin};
    is_solved_ = determinant > 0;
  }

  // Of one value, on the proposed line.
  TS_INLINE Floats loss_at(int i) const {
    const Floats error = proposed_.line.scale * codes_[i] + proposed_.line.offset - values_[i];
    return weights_[i] * (kLoss == Loss::kSquared ? error * error : absolute(error));
  }

  TS_INLINE void accept_first(Floats loss) { least_loss_ = is_flat_ ? Floats{} : loss; }  // nothing beats zero

  TS_INLINE void accept_if_better(Floats loss) {
    const Ints is_better = is_solved_ & (loss < least_loss_);
    least_loss_ = is_better ? loss : least_loss_;
    best_.line.scale = is_better ? proposed_.line.scale : best_.line.scale;
    best_.line.offset = is_better ? proposed_.line.offset : best_.line.offset;
    best_.inverse = is_better ? proposed_.inverse : best_.inverse;
    best_.origin = is_better ? proposed_.origin : best_.origin;
  }

  // Leaves the best line's codes.
  TS_INLINE Affine finish() {
    best_.inverse = is_flat_ ? Floats{} : best_.inverse;
    round_as(best_);
    return {is_flat_ ? Floats{} : best_.line.scale, best_.line.offset};
  }

 private:
  struct Candidate {
    Affine line;
    Floats inverse, origin;  // its codes are the nearest to inverse * (value - origin)
  };
  struct Sums {
    Floats total_code, squares, cross;  // weighted, of code, code * code and code * value
  };

  TS_INLINE void round_as(const Candidate& candidate) {
    for (int i = 0; i < kCount; ++i) {
      codes_[i] = nearest_between(candidate.inverse * (values_[i] - candidate.origin), 0, kMost);
    }
  }

  template <bool kIsSmall>
  TS_INLINE Sums round_and_sum(Floats inverse, Floats origin) {
    const Floats *values = values_, *weights = weights_;  // which the stores below might otherwise change
    Floats* codes = codes_;
    Sums sums = {};
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      const Floats steps = inverse * (values[i] - origin);
      const Floats code = kIsSmall ? nearest_small_between(steps, 0, kMost) : nearest_between(steps, 0, kMost);
      const Floats weighted = weights[i] * code;
      sums = {sums.total_code + weighted, sums.squares + weighted * code, sums.cross + weighted * values[i]};
      codes[i] = code;
    }
    return sums;
  }

  const Floats *values_, *weights_;
  Floats* codes_;
  Range range_;
  Floats total_weight_, total_value_, least_loss_;
  Ints is_flat_, is_solved_;
  Candidate best_, proposed_;
};

// Searches neighbouring groups in step. A trial waits for the one before it, and the other groups fill that time.
template <int kGroups, int kCount, int kMost, Loss kLoss = Loss::kSquared>
void search_affine(const Floats* values, const Floats* weights, Trials trials, Affine* lines, Floats* codes) {
  AffineSearch<kCount, kMost, kLoss> searches[kGroups];
  Floats losses[kGroups];
  const auto measure_losses = [&]() __attribute__((always_inline)) {
    for (Floats& loss : losses) loss = Floats{};
#pragma GCC unroll 2
    for (int i = 0; i < kCount; ++i) {
      for (int group = 0; group < kGroups; ++group) losses[group] += searches[group].loss_at(i);
    }
  };

  for (int group = 0; group < kGroups; ++group) {
    searches[group].start(values + kCount * group, weights + kCount * group, codes + kCount * group);
  }
  measure_losses();
  for (int group = 0; group < kGroups; ++group) searches[group].accept_first(losses[group]);
  for (int trial = 0; trial < trials.count; ++trial) {
    for (auto& search : searches) search.propose(trials.first + trials.step * trial + kMost);
    measure_losses();
    for (int group = 0; group < kGroups; ++group) searches[group].accept_if_better(losses[group]);
  }
  for (int group = 0; group < kGroups; ++group) lines[group] = searches[group].finish();
}

constexpr int kMostSweeps = 5;

// One step of coordinate descent: takes `proposed` for one code, where `is_allowed` and the fit gains by it.
// `rest` is the fit without that code. Gives the lanes that changed.
TS_INLINE Ints try_code(ScaleFit& fit, ScaleFit rest, Floats weight, Floats value, Floats proposed, Ints is_allowed) {
  const ScaleFit next = rest.with(weight, value, proposed);
  const Ints gains = next.cross * next.cross * fit.squares > fit.cross * fit.cross * next.squares;
  const Ints changes = is_allowed & (rest.cross > 0) & (next.squares > 0) & gains;
  fit = {changes ? next.cross : fit.cross, changes ? next.squares : fit.squares};
  return changes;
}

// Coordinate descent in one group, with the squares of the values for weights.
template <int kHalf>
class SignedDescent {
 public:
  TS_INLINE void start(const Floats* values, Floats* codes) {
    const Floats peak = peak_of(values, 16), inverse = float(-kHalf) / peak;
    is_negligible_ = absolute(peak) < kNegligible;
    ScaleFit fit;
#pragma GCC unroll 4
    for (int i = 0; i < 16; ++i) {
      codes[i] = is_negligible_ ? splat(-kHalf) : nearest_small_between(inverse * values[i], -kHalf, kHalf - 1);
      fit = fit.with(values[i] * values[i], values[i], codes[i]);
    }
    set_fit(fit);
    // The terms of the cross sum have one sign. If that is negative, try_code() takes nothing.
    threshold_ = (fit.cross > 0) & ~is_negligible_ ? splat(0.499f) : splat(__builtin_inff());
  }

  // A cheap test that is true whenever improve() would change the code, and seldom otherwise.
  // Let `share` be the value's part of the cross sum. Leaving the value out of the fit divides its distance from its
  // code by 1 - share, so the code can move only if distance + share / 2 reaches a half, less a margin for rounding.
  TS_INLINE bool may_improve(Floats value, Floats code) const {
    const Floats distance = absolute(between(value * inverse_, -kHalf, kHalf - 1) - code);
    return any(distance + absolute(value * value * value * code * half_over_cross_) > threshold_);
  }

  // Gives whether it changed in any lane.
  TS_INLINE bool improve(Floats value, Floats& code) {
    ScaleFit fit = fit_;
    const ScaleFit rest = fit.without(value * value, value, code);
    const Floats proposed = nearest_between(value * rest.squares / rest.cross, -kHalf, kHalf - 1);
    const Ints changes = try_code(fit, rest, value * value, value, proposed, (proposed != code) & ~is_negligible_);
    code = changes ? proposed : code;
    set_fit(fit);
    return any(changes);
  }

  TS_INLINE Floats scale() const { return is_negligible_ ? Floats{} : fit_.scale(); }

 private:
  TS_INLINE void set_fit(ScaleFit fit) {
    fit_ = fit;
    half_over_cross_ = 0.5f / fit.cross;
    inverse_ = 2 * fit.squares * half_over_cross_;
  }

  ScaleFit fit_;
  Floats inverse_, half_over_cross_, threshold_;
  Ints is_negligible_;
};

// As search_signed(), for 16 groups of 16, by improving one code at a time.
// Each step waits for the one before it in its group, so the groups take turns.
template <int kHalf>
void descend_signed(const Floats* values, Floats* scales, Floats* codes) {
  SignedDescent<kHalf> descents[16];
  for (int group = 0; group < 16; ++group) descents[group].start(values + 16 * group, codes + 16 * group);

  u32 unsettled = 0xFFFF;  // a bit for each group
  for (int sweep = 0; sweep < kMostSweeps && unsettled; ++sweep) {
    u32 changed = 0;
    for (int position = 0; position < 16; ++position) {
      u32 due = 0;
      for (u32 left = unsettled; left; left &= left - 1) {
        const int group = __builtin_ctz(left), i = 16 * group + position;
        due |= descents[group].may_improve(values[i], codes[i]) << group;
      }
      for (; due; due &= due - 1) {
        const int group = __builtin_ctz(due), i = 16 * group + position;
        changed |= descents[group].improve(values[i], codes[i]) << group;
      }
    }
    unsettled = changed;
  }
  for (int group = 0; group < 16; ++group) scales[group] = descents[group].scale();
}

// value = scale * code, with codes up to `most`, for the scales of a block's groups. Tries nine places for the largest,
// and then improves one code at a time. A scale is seldom negative. Its code then wraps around in a byte, as in ggml.
Floats search_unsigned(const Floats* values, const Floats* weights, int count, int most, Ints* codes) {
  const Floats largest = largest_positive(values, count);
  const auto code_of = [&](Floats steps) { return at_most(nearest_integer(steps), most); };
  const auto loss_with = [&](Floats inverse, int kept_bits) {
    const Floats scale = 1 / inverse;
    Floats loss = {};
    for (int i = 0; i < count; ++i) {
      const Floats error = values[i] - scale * to_floats(code_of(inverse * values[i]) & kept_bits);
      loss += weights[i] * error * error;
    }
    return loss;
  };

  Floats best_inverse = float(most) / largest;
  Floats least_loss = loss_with(best_inverse, 0xFF);
  for (int tenths = -4; tenths <= 4; ++tenths) {
    if (tenths == 0) continue;
    const Floats inverse = (0.1f * tenths + most) / largest, loss = loss_with(inverse, ~0);
    best_inverse = loss < least_loss ? inverse : best_inverse;
    least_loss = lesser(loss, least_loss);
  }

  ScaleFit fit;
  for (int i = 0; i < count; ++i) {
    const Ints code = code_of(best_inverse * values[i]);
    fit = fit.with(weights[i], values[i], to_floats(code));
    codes[i] = code & 0xFF;
  }
  for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
    Ints has_changed = {};
    for (int i = 0; i < count; ++i) {
      const ScaleFit rest = fit.without(weights[i], values[i], to_floats(codes[i]));
      const Ints proposed = code_of(values[i] * rest.squares / rest.cross);
      const Ints is_allowed = (rest.squares > 0) & (proposed != codes[i]);
      const Ints changes = try_code(fit, rest, weights[i], values[i], to_floats(proposed), is_allowed);
      codes[i] = changes ? proposed & 0xFF : codes[i];
      has_changed |= changes;
    }
    if (!any(has_changed)) break;
  }

  for (int i = 0; i < count; ++i) codes[i] = largest < kNegligible ? Ints{} : codes[i];
  return largest < kNegligible ? Floats{} : fit.scale();
}

}  // namespace
