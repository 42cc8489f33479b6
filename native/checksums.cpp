// Prints a checksum of each kernel's results on fixed inputs. Every build, on every processor, must
// print the same, which checks a processor that the Python tests can't run on. See `make aarch64`.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "kernels.h"

namespace tensorsmith {
extern const Kernels kernels_baseline;
}

namespace {

using Bytes = std::vector<uint8_t>;

void report(const char* kernel, const char* from, const char* to, const void* data, size_t size) {
  uint64_t sum = 0;
  for (size_t i = 0; i < size; ++i) sum = sum * 1000003 + static_cast<const uint8_t*>(data)[i];
  printf("%s %s %s %016llx\n", kernel, from, to, static_cast<unsigned long long>(sum));
}

void report_arithmetic(const tensorsmith::Kernels& kernels, const Bytes& input, Bytes& output, int type, bool is_double) {
  using tensorsmith::Opcode;
  const char* name = kernels.types[type].name;
  std::vector<tensorsmith::Step> steps = {{Opcode::kLoad, 0, {0}, 0}, {Opcode::kLoad, 1, {1}, 0}, {Opcode::kConstant, 2, {}, 0.3}};
  for (uint32_t code = uint32_t(Opcode::kAdd); code <= uint32_t(Opcode::kWhere); ++code) {
    steps.push_back({Opcode(code), 3, {code % 2, 2, 1}, 0});
    steps.push_back({Opcode::kAdd, 0, {0, 3}, 0});
  }
  steps.push_back({Opcode::kTotal, 0, {0}, 0});
  steps.push_back({Opcode::kStore, 0, {0}, 0});
  alignas(64) static uint8_t registers[4 * sizeof(double) * tensorsmith::kRegisterLength];
  const tensorsmith::Input inputs[] = {{input.data(), type, false}, {input.data() + 64, type, false}};
  double total = 0;
  kernels.evaluate({steps.data(), steps.size(), is_double, inputs, registers, type, output.data()}, 0, 3001, &total);
  report("evaluate", name, "", output.data(), output.size());
  report("total", name, "", &total, sizeof total);
  kernels.multiply({input.data(), input.data() + 64, output.data(), 7, 101, 75, 80, is_double, false});
  report("multiply", name, "", output.data(), output.size());
}

// Each row has a scale of its own, from subnormal to too large. Some columns have no importance.
void report_blocks(const tensorsmith::Kernels& kernels, Bytes& output) {
  constexpr size_t kRows = 45, kColumns = 768;
  std::mt19937 random(1);
  const auto uniform = [&] { return float(int(random() % 2001) - 1000) / 1000; };
  std::vector<float> values(kRows * kColumns), importance(kColumns);
  for (size_t i = 0; i < values.size(); ++i) values[i] = std::ldexp(uniform(), 4 * int(i / kColumns) - 144);
  for (float& each : importance) each = std::fmax(uniform(), -0.25f) + 0.25f;
  const auto bytes_of = [](const std::vector<float>& floats) { return reinterpret_cast<const uint8_t*>(floats.data()); };
  for (int to = 0; to < kernels.type_count; ++to) {
    const tensorsmith::TypeInfo& type = kernels.types[to];
    if (!type.encodable || !tensorsmith::is_quantised(type.block_size)) continue;
    kernels.encode_blocks(bytes_of(values), to, output.data(), values.size(), {});
    report("encode_blocks", "plain", type.name, output.data(), output.size());
    kernels.encode_blocks(bytes_of(values), to, output.data(), values.size(), {bytes_of(importance), kColumns});
    report("encode_blocks", "weighted", type.name, output.data(), output.size());
  }
}

// `input` holds only finite floats.
void report_decoders(const tensorsmith::Kernels& kernels, const Bytes& input, Bytes& output) {
  using tensorsmith::FieldOrder;
  using tensorsmith::Operation;
  constexpr size_t kInputs = 160, kOutputs = 35;  // whole tiles, and parts of them
  std::vector<uint32_t> groups(kInputs);
  for (size_t i = 0; i < kInputs; ++i) groups[i] = i % 5;
  for (int bits = 1; bits <= 8; ++bits) {
    kernels.unpack(input.data(), output.data(), 3001, bits, FieldOrder::kLowFirst);
    report("unpack", "", "", output.data(), output.size());
    const uint8_t *scales = input.data() + 64, *zeros = input.data() + 128;
    kernels.decode_columns({input.data(), kInputs, kOutputs, size_t(bits), kOutputs, groups.data(), scales, zeros}, output.data());
    report("decode_columns", "", "", output.data(), output.size());
  }
  for (const FieldOrder order : {FieldOrder::kHighFirst, FieldOrder::kEvensFirst}) {
    kernels.unpack(input.data(), output.data(), 3000, 4, order);
    report("unpack", "", "", output.data(), output.size());
  }
  std::vector<float> table(256);
  std::vector<double> factors(256);
  for (int i = 0; i < 256; ++i) table[i] = factors[i] = (i + 1) / 7.0;
  for (const size_t entries : {16, 256}) {
    kernels.look_up(input.data(), table.data(), entries, output.data(), 3001);
    report("look_up", "", "", output.data(), output.size());
  }
  const tensorsmith::ScaledAxis axes[] = {{2, 1, 0}, {5, 2, 1}, {300, 32, 7}};
  const auto* scales = reinterpret_cast<const uint8_t*>(factors.data());
  for (const Operation operation : {Operation::kMultiply, Operation::kDivide, Operation::kAdd}) {
    kernels.scale(output.data(), axes, scales, operation == Operation::kMultiply ? scales + 8 : nullptr, operation);
    report("scale", "", "", output.data(), output.size());
  }
}

void report_masks(const tensorsmith::Kernels& kernels, Bytes& output) {
  kernels.uniform(12345, 678, output.data(), 3001);
  report("uniform", "", "", output.data(), output.size());
  const uint32_t crc = kernels.crc32c(output.data(), 3001);
  report("crc32c", "", "", &crc, sizeof crc);
  std::vector<uint32_t> counts(1 << 16);
  kernels.tally(output.data(), 3001, 0, 16, 16, counts.data());
  kernels.tally(output.data(), 3001, 0x3F00, 0, 16, counts.data());
  report("tally", "", "", counts.data(), sizeof(uint32_t) * counts.size());
}

}  // namespace

int main() {
  const tensorsmith::Kernels& kernels = tensorsmith::kernels_baseline;
  constexpr size_t kCount = 1 << 14;
  std::mt19937 random(0);
  Bytes input(16 * kCount), output(16 * kCount);
  for (int from = 0; from < kernels.type_count; ++from) {
    const tensorsmith::TypeInfo& type = kernels.types[from];
    // Processors give different NaNs for 0 * infinity, so the scales of quantised blocks are kept finite.
    for (uint8_t& byte : input) byte = random() & (type.block_size >= 32 ? 0xBB : 0xFF);
    for (int to = 0; to < kernels.type_count; ++to) {
      if (!kernels.types[to].encodable) continue;
      kernels.cast(from, input.data(), to, output.data(), kCount, to % 2);
      report("cast", type.name, kernels.types[to].name, output.data(), output.size());
    }
    for (uint8_t& byte : input) byte &= 0xBB;
    const auto comparison = kernels.compare(from, input.data(), from, input.data() + type.block_bytes, kCount / 2, {0.1, 0.1, true});
    report("compare", type.name, "", &comparison, sizeof comparison);
    const auto summary = kernels.summarize(from, input.data(), kCount);
    report("summarize", type.name, "", &summary, sizeof summary);
    const auto update = kernels.follow(from, input.data(), from, input.data() + type.block_bytes, kCount / 2);
    report("follow", type.name, "", &update, sizeof update);
  }
  report_decoders(kernels, input, output);
  for (int type = 0; type < kernels.type_count; ++type) {
    const char* name = kernels.types[type].name;
    if (strcmp(name, "float16") && strcmp(name, "bfloat16") && strcmp(name, "float32")) continue;
    for (int code = 0; code <= int(tensorsmith::Code::kMxFloat4); ++code) {
      const auto error = kernels.quantize(
          type, {tensorsmith::Code(code), input.data(), 8, 2048, 1, 32, 100, output.data(), output.data() + kCount});
      report("quantize", name, "", output.data(), output.size());
      report("error", name, "", &error, 2 * sizeof(double));
    }
    const double largest = kernels.largest_magnitude(type, input.data(), 3001);
    report("largest_magnitude", name, "", &largest, sizeof largest);
    for (const bool is_double : {false, true}) report_arithmetic(kernels, input, output, type, is_double);
  }
  report_blocks(kernels, output);
  report_masks(kernels, output);
  for (const int64_t item : {1, 2, 4, 8, 16}) {
    const tensorsmith::Axis axes[] = {{101, item, 150 * item}, {150, 101 * item, item}};
    kernels.copy(input.data(), output.data(), axes, 2, item);
    report("transpose", "", "", output.data(), output.size());
  }
}
