// An encoder for each of GGUF's quantised types: how it weights errors, which search it uses, and where the results go.
// They follow ggml, and give its bytes. gguf_blocks.h describes the fields.
#pragma once

#include "block_fields.h"
#include "scale_search.h"

namespace {

// An encoder has encode(panel, bytes), and kLimit: the largest magnitude for which its float16 scales suffice.
template <class Type>
struct BlockEncoder;

struct EncoderDefaults {
  static constexpr bool kUsesRowMeanSquare = false;
};

// How much an error in each value counts.
TS_INLINE void weigh_by_importance(const Panel& panel, int start, int count, Floats floor_square, Floats* weights) {
  for (int i = 0; i < count; ++i) {
    const Floats value = panel.values[start + i];
    weights[i] = panel.importance[start + i] * square_root(floor_square + value * value);
  }
}

TS_INLINE void weigh_by_square(const Floats* values, int count, Floats* weights) {
  for (int i = 0; i < count; ++i) weights[i] = values[i] * values[i];
}

TS_INLINE void weigh_by_magnitude(const Floats* values, int count, Floats floor, Floats* weights) {
  for (int i = 0; i < count; ++i) weights[i] = floor + absolute(values[i]);
}

// Of a block, times `factor`. Only importance needs it.
TS_INLINE Floats mean_square(const Panel& panel, int count, float factor) {
  return panel.importance ? factor * sum_of_squares(panel.values, count) / float(count) : Floats{};
}

// Blocks of 32 values, with one scale. Without importance it comes straight from the extremes.

// Gives the codes 0 where a scale is too small to invert. It is zero as a float16 anyway.
TS_INLINE Ints truncated_code(Floats steps, Floats inverse) {
  return to_ints(absolute(inverse) < __builtin_inff() ? steps : Floats{});
}

template <>
struct BlockEncoder<Q8_0> : EncoderDefaults {
  static constexpr float kLimit = kLargestHalf * 127;

  static void encode(const Panel& panel, Ints* bytes) {
    const Floats scale = absolute(peak_of(panel.values, 32)) / 127;
    const Floats inverse = 1 / scale < __builtin_inff() ? 1 / scale : Floats{};
    put_half(bytes, scale);
    for (int i = 0; i < 32; ++i) {  // halves round away from zero
      const Floats steps = panel.values[i] * inverse;
      const Ints whole = to_ints(steps);
      bytes[2 + i] = whole + to_ints(2 * (steps - to_floats(whole)));
    }
  }
};

template <bool kHasMinimum, bool kHasFifthBit>
struct BlockEncoder<Nibbles<kHasMinimum, kHasFifthBit>> {
  static constexpr int kHalf = kHasFifthBit ? 16 : 8, kMost = 2 * kHalf - 1;
  static constexpr float kLimit = kLargestHalf * (kHasMinimum ? 1 : kHalf);
  static constexpr bool kUsesRowMeanSquare = true;

  static void encode(const Panel& panel, Ints* bytes) {
    Ints codes[32];
    const Affine line = panel.importance ? search(panel, codes) : round(panel.values, codes);
    put_half(bytes, line.scale);
    if constexpr (kHasMinimum) put_half(bytes + 2, line.offset);
    if constexpr (kHasFifthBit) put_neighbours(bytes + 2 + 2 * kHasMinimum, 4, codes, 4, 1);
    put_planes(bytes + 2 + 2 * kHasMinimum + 4 * kHasFifthBit, 16, codes, 0, 4);
  }

  static TS_INLINE Affine round(const Floats* values, Ints* codes) {
    Affine line = {};
    if constexpr (kHasMinimum) {
      const auto [lowest, highest] = range_of(values, 32);
      line = {(highest - lowest) / float(kMost), lowest};
    } else {
      line.scale = peak_of(values, 32) / float(-kHalf);
    }
    const Floats inverse = inverse_or_zero(line.scale);
    for (int i = 0; i < 32; ++i) {
      const Floats steps = kHasMinimum ? (values[i] - line.offset) * inverse + 0.5f : values[i] * inverse + (kHalf + 0.5f);
      codes[i] = at_most(truncated_code(steps, inverse), kMost);
    }
    return line;
  }

  static Affine search(const Panel& panel, Ints* codes) {
    Floats weights[32], found[32];
    weigh_by_importance(panel, 0, 32, panel.row_mean_square, weights);
    Affine line = {};
    if constexpr (kHasMinimum) {
      search_affine<1, 32, kMost>(panel.values, weights, kFineTrials, &line, found);
    } else {
      line.scale = search_signed<32, kHalf>(panel.values, weights, found);
    }
    for (int i = 0; i < 32; ++i) codes[i] = to_ints(found[i]) + (kHasMinimum ? 0 : kHalf);
    return line;
  }
};

// K-quants. Each group of a block has a scale, which is itself stored as a small multiple of the block's.
// The values are then rounded again, for the scale as it is stored. If that is zero, the search's codes stay.

// Q2_K, Q4_K and Q5_K: value = scale * code - minimum.
template <int kGroups, int kMost, int kMostMultiple>
struct AffineGroups {
  static constexpr int kGroupSize = 256 / kGroups;
  static constexpr bool kIsQ2 = kMost == 3;

  Floats found[256];              // the search's codes
  Floats total_weights[kGroups];  // only with importance
  Floats scale_unit, minimum_unit;
  Ints scale_multiples[kGroups], minimum_multiples[kGroups];

  // Finds the lines, and writes the two units.
  TS_INLINE void fit(const Panel& panel, Ints* unit_bytes) {
    const Floats floor_square = mean_square(panel, 256, kIsQ2 ? 1 : 2);
    Affine lines[kGroups];
    for (int first = 0; first < kGroups; first += kInStep) {
      Floats weights[kInStep * kGroupSize];
      for (int i = 0; i < kInStep; ++i) weigh(panel, first + i, floor_square, weights + kGroupSize * i);
      search(panel, kGroupSize * first, weights, lines + first);
    }
    Floats scales[kGroups], minimums[kGroups];
    for (int group = 0; group < kGroups; ++group) {
      scales[group] = lines[group].scale;
      minimums[group] = -lines[group].offset;
    }
    scale_unit = put_half(unit_bytes, choose_unit(panel, scales, scale_multiples));
    minimum_unit = put_half(unit_bytes + 2, choose_unit(panel, minimums, minimum_multiples));
  }

  // For a group whose multiples will be read as these.
  TS_INLINE void round_again(const Panel& panel, int group, Ints scale_multiple, Ints minimum_multiple, Ints* codes) const {
    const Floats scale = scale_unit * to_floats(scale_multiple), minimum = minimum_unit * to_floats(minimum_multiple);
    for (int i = kGroupSize * group; i < kGroupSize * (group + 1); ++i) {
      codes[i] = to_ints(scale != 0 ? nearest_between((panel.values[i] + minimum) / scale, 0, kMost) : found[i]);
    }
  }

 private:
  static constexpr int kInStep = 2;  // groups

  TS_INLINE void weigh(const Panel& panel, int group, Floats floor_square, Floats* weights) {
    const Floats* values = panel.values + kGroupSize * group;
    if (panel.importance) {
      weigh_by_importance(panel, kGroupSize * group, kGroupSize, floor_square, weights);
      total_weights[group] = sum_of(weights, kGroupSize);
    } else {
      const Floats floor = kIsQ2 ? Floats{} : square_root(sum_of_squares(values, kGroupSize) / float(kGroupSize));
      weigh_by_magnitude(values, kGroupSize, floor, weights);
    }
  }

  TS_INLINE void search(const Panel& panel, int start, const Floats* weights, Affine* lines) {
    const Floats* values = panel.values + start;
    constexpr Trials kPlainTrials = kMost == 15 ? kMoreTrials : kFewTrials;
    constexpr Loss kPlainLoss = kIsQ2 ? Loss::kAbsolute : Loss::kSquared;
    if (panel.importance) {
      search_affine<kInStep, kGroupSize, kMost>(values, weights, kFineTrials, lines, found + start);
    } else {
      search_affine<kInStep, kGroupSize, kMost, kPlainLoss>(values, weights, kPlainTrials, lines, found + start);
    }
  }

  // The multiples are bytes, and a negative one has wrapped around.
  TS_INLINE Floats choose_unit(const Panel& panel, const Floats* values, Ints* multiples) const {
    if (panel.importance) return search_unsigned(values, total_weights, kGroups, kMostMultiple, multiples);
    const Floats largest = largest_positive(values, kGroups);
    const Floats inverse = largest > 0 ? float(kMostMultiple) / largest : Floats{};
    for (int group = 0; group < kGroups; ++group) multiples[group] = nearest_integer(inverse * values[group]) & 0xFF;
    return largest / float(kMostMultiple);
  }
};

template <>
struct BlockEncoder<Q2_K> : EncoderDefaults {
  static constexpr float kLimit = kLargestHalf * 15;

  static void encode(const Panel& panel, Ints* bytes) {
    AffineGroups<16, 3, 15> groups;
    groups.fit(panel, bytes + 80);
    Ints codes[256];
    for (int group = 0; group < 16; ++group) {
      bytes[group] = groups.scale_multiples[group] | groups.minimum_multiples[group] << 4;
      groups.round_again(panel, group, bytes[group] & 15, bytes[group] >> 4 & 15, codes);
    }
    put_pairs(bytes + 16, codes, 0);
  }
};

template <bool kHasFifthBit>
struct BlockEncoder<GroupedNibbles<kHasFifthBit>> : EncoderDefaults {
  static constexpr float kLimit = kLargestHalf * 63;

  static void encode(const Panel& panel, Ints* bytes) {
    AffineGroups<8, kHasFifthBit ? 31 : 15, 63> groups;
    groups.fit(panel, bytes);
    Ints *scales = groups.scale_multiples, *minimums = groups.minimum_multiples;
    // ggml's Q4_K with importance lets a wrapped multiple spill into its neighbour's bits.
    if (kHasFifthBit || !panel.importance) {
      for (int group = 0; group < 8; ++group) {
        scales[group] = at_most(scales[group], 63);
        minimums[group] = at_most(minimums[group], 63);
      }
    }

    Ints codes[256];
    for (int early = 0; early < 4; ++early) {
      const int late = early + 4;
      Ints* six = bytes + 4 + early;
      six[0] = (scales[early] | scales[late] >> 4 << 6) & 0xFF;
      six[4] = (minimums[early] | minimums[late] >> 4 << 6) & 0xFF;
      six[8] = (scales[late] & 15) | (minimums[late] & 15) << 4;
      groups.round_again(panel, early, six[0] & 63, six[4] & 63, codes);
      groups.round_again(panel, late, (six[8] & 15) | six[0] >> 6 << 4, six[8] >> 4 | six[4] >> 6 << 4, codes);
    }
    if constexpr (kHasFifthBit) put_planes(bytes + 16, 32, codes, 4, 1);
    for (int part = 0; part < 4; ++part) put_planes(bytes + 16 + 32 * kHasFifthBit + 32 * part, 32, codes + 64 * part, 0, 4);
  }
};

// Q3_K and Q6_K: value = unit * multiple * (code - half), in 16 groups.
TS_INLINE void round_signed_again(const Floats* values, const Floats* found, Floats unit, const Ints* multiples, int half,
                                  Ints* codes) {
  for (int group = 0; group < 16; ++group) {
    const Floats scale = unit * to_floats(multiples[group]);
    for (int i = 16 * group; i < 16 * group + 16; ++i) {
      codes[i] = to_ints(scale != 0 ? nearest_between(values[i] / scale, -half, half - 1) : found[i]) + half;
    }
  }
}

TS_INLINE Ints as_signed_byte(Ints values) { return ((values + 128) & 0xFF) - 128; }

template <>
struct BlockEncoder<Q3_K> : EncoderDefaults {
  static constexpr float kLimit = kLargestHalf * 32 * 4;

  static void encode(const Panel& panel, Ints* bytes) {
    Floats found[256];
    Ints multiples[16], codes[256];
    const Floats unit = panel.importance ? search_weighted(panel, found, multiples) : search(panel.values, found, multiples);
    round_signed_again(panel.values, found, put_half(bytes + 108, unit), multiples, 4, codes);
    put_planes(bytes, 32, codes, 2, 1);
    put_pairs(bytes + 32, codes, 0);
    for (Ints& multiple : multiples) multiple += 32;
    put_planes(bytes + 96, 8, multiples, 0, 4);
    put_planes(bytes + 104, 4, multiples, 4, 2);
  }

  static Floats search(const Floats* values, Floats* found, Ints* multiples) {
    Floats scales[16];
    descend_signed<4>(values, scales, found);
    const Floats peak = peak_of(scales, 16), inverse = -32 / peak;
    for (int group = 0; group < 16; ++group) {
      const Ints multiple = at_least(at_most(as_signed_byte(nearest_integer(inverse * scales[group])), 31), -32);
      multiples[group] = peak != 0 ? multiple : Ints{} - 32;
    }
    return peak != 0 ? 1 / inverse : Floats{};
  }

  static Floats search_weighted(const Panel& panel, Floats* found, Ints* multiples) {
    const Floats floor_square = mean_square(panel, 256, 2);
    Floats scales[16], total_weights[16], weights[16], found_multiples[16];
    for (int group = 0; group < 16; ++group) {
      weigh_by_importance(panel, 16 * group, 16, floor_square, weights);
      total_weights[group] = sum_of(weights, 16);
      scales[group] = search_signed<16, 4>(panel.values + 16 * group, weights, found + 16 * group);
    }
    const Floats unit = search_signed<16, 32>(scales, total_weights, found_multiples);
    for (int group = 0; group < 16; ++group) multiples[group] = to_ints(found_multiples[group]);
    return unit;
  }
};

template <>
struct BlockEncoder<Q6_K> : EncoderDefaults {
  static constexpr float kLimit = kLargestHalf * 128 * 32;

  static void encode(const Panel& panel, Ints* bytes) {
    Floats scales[16], squares[16], found[256];
    for (int group = 0; group < 16; ++group) {
      const int start = 16 * group;
      if (!panel.importance) weigh_by_square(panel.values + start, 16, squares);
      const Floats* weights = panel.importance ? panel.importance + start : squares;
      scales[group] = search_signed<16, 32>(panel.values + start, weights, found + start);
    }

    const Floats peak = peak_of(scales, 16), inverse = -128 / peak;
    Ints *multiples = bytes + 192, codes[256];
    for (int group = 0; group < 16; ++group) {
      multiples[group] = as_signed_byte(at_most(nearest_integer(inverse * scales[group]), 127));
    }
    round_signed_again(panel.values, found, put_half(bytes + 208, 1 / inverse), multiples, 32, codes);
    for (int part = 0; part < 2; ++part) put_planes(bytes + 64 * part, 64, codes + 128 * part, 0, 4);
    put_pairs(bytes + 128, codes, 4);

    const Ints is_negligible = absolute(peak) < kNegligible;
    if (!any(is_negligible)) return;
    for (size_t i = 0; i < Q6_K::kBlockBytes; ++i) bytes[i] &= ~is_negligible;
  }
};

// IQ4_NL and IQ4_XS: value = scale * level, in groups of 32.

TS_INLINE Floats search_level_group(const Panel& panel, int start, Floats floor_square) {
  Floats weights[32];
  if (panel.importance) {
    weigh_by_importance(panel, start, 32, floor_square, weights);
  } else {
    weigh_by_square(panel.values + start, 32, weights);
  }
  return search_levels(panel.values + start, weights);
}

// The scale is the one before its rounding to float16.
void put_level_codes(Ints* bytes, const Floats* values, Floats scale) {
  const Floats inverse = inverse_or_zero(scale);
  Ints codes[32];
  for (int i = 0; i < 32; ++i) codes[i] = nearest_level_code(inverse * values[i]);
  put_planes(bytes, 16, codes, 0, 4);
}

template <>
struct BlockEncoder<IQ4_NL> : EncoderDefaults {
  static constexpr float kLimit = kLargestHalf * kNonLinearLevels[15];

  static void encode(const Panel& panel, Ints* bytes) {
    const Floats scale = search_level_group(panel, 0, mean_square(panel, 32, 2));
    put_half(bytes, scale);
    put_level_codes(bytes + 2, panel.values, scale);
  }
};

template <>
struct BlockEncoder<IQ4_XS> : EncoderDefaults {
  static constexpr float kLimit = kLargestHalf * 32 * kNonLinearLevels[15];

  static void encode(const Panel& panel, Ints* bytes) {
    const Floats floor_square = mean_square(panel, 256, 2);
    Floats scales[8];
    for (int group = 0; group < 8; ++group) scales[group] = search_level_group(panel, 32 * group, floor_square);

    const Floats unit = -peak_of(scales, 8) / 32, inverse = inverse_or_zero(unit);
    Ints multiples[8];
    for (int group = 0; group < 8; ++group) {
      const Floats multiple = nearest_between(inverse * scales[group], -32, 31);
      put_level_codes(bytes + 8 + 16 * group, panel.values + 32 * group, unit * multiple);
      multiples[group] = to_ints(multiple) + 32;
    }
    put_half(bytes, unit);
    put_neighbours(bytes + 2, 2, multiples, 4, 2);
    put_neighbours(bytes + 4, 4, multiples, 0, 4);
  }
};

}  // namespace
