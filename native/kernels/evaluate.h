// Element-wise arithmetic. A program's steps each take one batch, so that all between them stays in the first-level cache.
#pragma once

#include "cast.h"
#include "reduce.h"

namespace {

using tensorsmith::kRegisterLength;
using tensorsmith::Opcode;
using tensorsmith::Program;
using tensorsmith::Step;

// Which NaN an operation gives depends on the processor, and on the order that the compiler chose for its operands.
template <class Real>
TS_INLINE Real with_one_nan(Real value) {
  return value == value ? value : Real(__builtin_nanf(""));
}

template <class Real, class Function>
TS_INLINE void fill(Real* target, size_t count, Function function) {
  // A target may be an operand too, but never overlaps one in part.
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#pragma GCC unroll 4
#endif
  for (size_t i = 0; i < count; ++i) target[i] = function(i);
}

template <class Real>
double total(const Real* values, size_t count) {
  constexpr size_t kTotalLanes = 4 * kLanes;  // enough to hide an addition's latency
  Doubles lanes[kTotalLanes / kWidth] = {};
  const u8* data = reinterpret_cast<const u8*>(values);
  size_t i = 0;
  for (; i + kTotalLanes <= count; i += kTotalLanes) {
    for (size_t j = 0; j < kTotalLanes / kWidth; ++j) lanes[j] += load_doubles<Real>(data, i + j * kWidth);
  }
  constexpr size_t kVectors = kLanes / kWidth;
  double sum = 0;
  for (size_t j = 0; j < kVectors; ++j) {
    add_lanes(sum, (lanes[j] + lanes[j + kVectors]) + (lanes[j + 2 * kVectors] + lanes[j + 3 * kVectors]));
  }
  for (; i < count; ++i) sum += values[i];
  return sum;
}

template <class Real>
void load_input(const tensorsmith::Input& input, size_t start, size_t count, Real* target) {
  constexpr int kType = sizeof(Real) == 4 ? kId_float32 : kId_float64;
  const size_t width = kTypes[input.type].block_bytes;
  const u8* data = input.is_scalar ? input.data : input.data + start * width;
  cast(input.type, data, kType, reinterpret_cast<u8*>(target), input.is_scalar ? 1 : count, false);
  if (input.is_scalar) fill(target, count, [value = target[0]](size_t) { return value; });
}

template <class Real>
bool run_batch(const Program& program, size_t start, size_t count, Encoder encode, double* totals) {
  const auto at = [&](u32 number) { return reinterpret_cast<Real*>(program.registers) + number * kRegisterLength; };
  bool overflows = false;
  for (const Step* step = program.steps; step < program.steps + program.step_count; ++step) {
    if (step->opcode == Opcode::kLoad) {
      load_input(program.inputs[step->operands[0]], start, count, at(step->target));
      continue;
    }
    const Real *a = at(step->operands[0]), *b = at(step->operands[1]), *c = at(step->operands[2]);
    if (step->opcode == Opcode::kTotal) {
      totals[step->target] += total(a, count);
      continue;
    }
    Real* target = at(step->target);
    const Real constant = Real(step->constant);
    switch (step->opcode) {
      case Opcode::kConstant: fill(target, count, [=](size_t) { return constant; }); break;
      case Opcode::kAdd: fill(target, count, [=](size_t i) { return a[i] + b[i]; }); break;
      case Opcode::kSubtract: fill(target, count, [=](size_t i) { return a[i] - b[i]; }); break;
      case Opcode::kMultiply: fill(target, count, [=](size_t i) { return a[i] * b[i]; }); break;
      case Opcode::kDivide: fill(target, count, [=](size_t i) { return a[i] / b[i]; }); break;
      case Opcode::kNegate: fill(target, count, [=](size_t i) { return -a[i]; }); break;
      case Opcode::kAbsolute:
        fill(target, count, [=](size_t i) { return sizeof(Real) == 4 ? __builtin_fabsf(a[i]) : Real(__builtin_fabs(a[i])); });
        break;
      case Opcode::kLess: fill(target, count, [=](size_t i) { return a[i] < b[i] ? Real(1) : Real(0); }); break;
      case Opcode::kWhere:
        fill(target, count, [=](size_t i) {
          const Real chosen = b[i], other = c[i];  // both are loaded, or the loop would branch
          return a[i] != 0 ? chosen : other;
        });
        break;
      default:
        fill(target, count, [=](size_t i) { return with_one_nan(a[i]); });
        u8* output = program.output + start * kTypes[program.output_type].block_bytes;
        overflows |= encode(reinterpret_cast<const u8*>(target), output, count, false);
    }
  }
  return !overflows;
}

template <class Real>
bool run(const Program& program, size_t start, size_t stop, double* totals) {
  const Encoder encode = encoder_for<Real>(program.output_type);
  bool fits = true;
  for (; start < stop; start += kRegisterLength) {
    fits &= run_batch<Real>(program, start, smaller(kRegisterLength, stop - start), encode, totals);
  }
  return fits;
}

bool evaluate(const Program& program, size_t start, size_t stop, double* totals) {
  return (program.is_double ? run<double> : run<float>)(program, start, stop, totals);
}

}  // namespace
