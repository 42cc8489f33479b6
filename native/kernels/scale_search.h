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

// value = scale * code, with codes from -half to half - 1. Tries 19 places near -half for the peak.
template <int kCount>
Floats search_signed(const Floats* values, const Floats* weights, int half, Floats* codes) {
  const Floats peak = peak_of(values, kCount);
  const auto code_of = [&](Floats steps) { return nearest_small_between(steps, -half, half - 1); };
  const auto fit_with = [&](Floats inverse) {
    ScaleFit fit;
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) fit = fit.with(weights[i], values[i], code_of(inverse * values[i]));
    return fit;
  };

  Floats best_inverse = float(-half) / peak;
  BestScale best(fit_with(best_inverse));
  for (int tenths = -9; tenths <= 9; ++tenths) {
    if (tenths == 0) continue;
    const Floats inverse = -(half + 0.1f * tenths) / peak;
    best_inverse = best.consider(fit_with(inverse)) ? inverse : best_inverse;
  }

  const Ints is_negligible = absolute(peak) < kNegligible;
  for (int i = 0; i < kCount; ++i) codes[i] = is_negligible ? splat(-half) : code_of(best_inverse * values[i]);
  return is_negligible ? Floats{} : best.scale;
}

// Gives `choices[k]`, where level k is the nearest of the non-linear ones. A tie goes to the higher.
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

// value = scale * code + offset. The offset is never positive.
struct Affine {
  Floats scale, offset;
};

// The candidates of a search: trial k spreads the values over `most + first + k * step` codes.
struct Trials {
  float first, step;
  int count;
};
constexpr Trials kFewTrials = {-0.5f, 0.1f, 16}, kMoreTrials = {-1.0f, 0.1f, 21}, kFineTrials = {-0.9f, 0.05f, 37};

enum class Loss { kSquared, kAbsolute };

// Codes are from 0 to `most`. Each trial rounds the values, and then fits a line to those codes.
template <int kCount, Loss kLoss = Loss::kSquared>
Affine search_affine(const Floats* values, const Floats* weights, int most, Trials trials, Floats* codes) {
  const auto [lowest, highest] = range_of(values, kCount);
  Floats total_weight = weights[0], total_value = weights[0] * values[0];
  for (int i = 1; i < kCount; ++i) {
    total_weight += weights[i];
    total_value += weights[i] * values[i];
  }
  const auto round_with = [&](Floats inverse, Floats offset) {
    for (int i = 0; i < kCount; ++i) codes[i] = nearest_between(inverse * (values[i] - offset), 0, most);
  };
  const auto loss_of = [&](Affine line) {
    Floats loss = {};
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      const Floats error = line.scale * codes[i] + line.offset - values[i];
      loss += weights[i] * (kLoss == Loss::kSquared ? error * error : absolute(error));
    }
    return loss;
  };

  // The best trial's codes are made again at the end, from the inverse and the offset that it rounded with.
  const Floats first_offset = lesser(Floats{}, lowest);
  Floats best_inverse = float(most) / (highest - first_offset), rounding_offset = first_offset;
  Affine best = {1 / best_inverse, first_offset};
  round_with(best_inverse, rounding_offset);
  const Ints is_flat = highest == first_offset;
  Floats least_loss = is_flat ? Floats{} : loss_of(best);  // which no trial can beat

  for (int trial = 0; trial < trials.count; ++trial) {
    const Floats inverse = (trials.first + trials.step * trial + most) / (highest - best.offset);
    Floats total_code = {}, squares = {}, cross = {};
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      const Floats code = nearest_between(inverse * (values[i] - best.offset), 0, most);
      const Floats weighted = weights[i] * code;
      total_code += weighted;
      squares += weighted * code;
      cross += weighted * values[i];
      codes[i] = code;
    }
    const Floats determinant = total_weight * squares - total_code * total_code;
    const Floats scale = (total_weight * cross - total_value * total_code) / determinant;
    const Floats offset = (squares * total_value - total_code * cross) / determinant;
    const Affine line = {offset > 0 ? cross / squares : scale, lesser(Floats{}, offset)};

    const Floats loss = loss_of(line);
    const Ints is_better = (determinant > 0) & (loss < least_loss);
    least_loss = is_better ? loss : least_loss;
    best_inverse = is_better ? inverse : best_inverse;
    rounding_offset = is_better ? best.offset : rounding_offset;
    best = {is_better ? line.scale : best.scale, is_better ? line.offset : best.offset};
  }

  round_with(is_flat ? Floats{} : best_inverse, rounding_offset);
  return {is_flat ? Floats{} : best.scale, best.offset};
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

// As search_signed() with the squares for weights, for 16 groups of 16. It improves one code at a time.
void descend_signed(const Floats* values, int half, Floats* scales, Floats* codes) {
  ScaleFit fits[16];
  Ints is_negligible[16];
  for (int group = 0; group < 16; ++group) {
    const Floats peak = peak_of(values + 16 * group, 16), inverse = float(-half) / peak;
    is_negligible[group] = absolute(peak) < kNegligible;
    for (int i = 16 * group; i < 16 * group + 16; ++i) {
      codes[i] = nearest_small_between(inverse * values[i], -half, half - 1);
      fits[group] = fits[group].with(values[i] * values[i], values[i], codes[i]);
    }
  }

  // Each step waits for the one before it in its group, so the groups take turns.
  int unsettled[16], unsettled_count = 16;
  for (int group = 0; group < 16; ++group) unsettled[group] = group;
  for (int sweep = 0; sweep < kMostSweeps; ++sweep) {
    Ints has_changed[16] = {};
    for (int position = 0; position < 16; ++position) {
      for (int turn = 0; turn < unsettled_count; ++turn) {
        const int group = unsettled[turn], i = 16 * group + position;
        const Floats weight = values[i] * values[i];
        const ScaleFit rest = fits[group].without(weight, values[i], codes[i]);
        const Floats proposed = nearest_between(values[i] * rest.squares / rest.cross, -half, half - 1);
        const Ints changes = try_code(fits[group], rest, weight, values[i], proposed, proposed != codes[i]);
        codes[i] = changes ? proposed : codes[i];
        has_changed[turn] |= changes;
      }
    }
    int kept = 0;
    for (int turn = 0; turn < unsettled_count; ++turn) {
      unsettled[kept] = unsettled[turn];
      kept += any(has_changed[turn]);
    }
    unsettled_count = kept;
  }

  for (int group = 0; group < 16; ++group) {
    scales[group] = is_negligible[group] ? Floats{} : fits[group].scale();
    for (int i = 16 * group; i < 16 * group + 16; ++i) codes[i] = is_negligible[group] ? splat(-half) : codes[i];
  }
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
