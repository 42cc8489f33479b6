// The binding of the kernels for arithmetic and for masks. Like module.cpp, it checks every extent.
#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>

#include "binding.h"

namespace tensorsmith {
namespace {

using Objects = std::vector<nb::handle>;
using Names = std::vector<std::string_view>;

bool is_double(std::string_view name) {
  require(name == "float32" || name == "float64", "arithmetic is in float32 or float64");
  return name == "float64";
}

// A checked program, with its inputs pinned and its registers allocated.
class Loaded {
 public:
  Loaded(const nb::bytes& code, std::string_view working, const Objects& inputs, const Names& types, size_t count) {
    require(code.size() > 0 && code.size() % sizeof(Step) == 0 && inputs.size() == types.size(), "the program is malformed");
    steps_.resize(code.size() / sizeof(Step));
    memcpy(steps_.data(), code.data(), code.size());
    for (size_t i = 0; i < inputs.size(); ++i) add_input(inputs[i], type_id(types[i]), count);
    for (const Step& step : steps_) check(step);
    registers_.reset(new Register[register_count_]);
    program = {steps_.data(), steps_.size(), is_double(working), inputs_.data(), registers_[0].bytes, type_id(working), nullptr};
  }

  Program program;
  size_t total_count = 0;
  bool stores = false;

 private:
  struct alignas(64) Register {
    uint8_t bytes[sizeof(double) * kRegisterLength];
  };

  void add_input(nb::handle object, int type, size_t count) {
    const Bytes& bytes = pinned_.emplace_back(object, PyBUF_SIMPLE);
    const size_t length = element_count(type, bytes);
    require(active.kernels->types[type].block_size == 1 && (length == count || length == 1), "an input doesn't fit");
    inputs_.push_back({bytes.data(), type, length != count});
  }

  void check(const Step& step) {
    const bool loads = step.opcode == Opcode::kLoad, totals = step.opcode == Opcode::kTotal;
    require(step.opcode <= Opcode::kTotal && (!loads || step.operands[0] < inputs_.size()), "a step is malformed");
    const size_t highest = std::max({step.target, loads ? 0 : step.operands[0], step.operands[1], step.operands[2]});
    require(highest < steps_.size(), "a step is malformed");
    register_count_ = std::max(register_count_, highest + 1);
    if (totals) total_count = std::max<size_t>(total_count, step.target + 1);
    stores |= step.opcode == Opcode::kStore;
  }

  std::vector<Step> steps_;
  std::deque<Bytes> pinned_;
  std::vector<Input> inputs_;
  size_t register_count_ = 0;
  std::unique_ptr<Register[]> registers_;
};

bool evaluate(const nb::bytes& code, std::string_view working, const Objects& inputs, const Names& types,
              nb::handle output_object, std::string_view output_name) {
  const Bytes output(output_object, PyBUF_WRITABLE);
  const int type = type_id(output_name);
  const size_t count = element_count(type, output);
  Loaded loaded(code, working, inputs, types, count);
  const TypeInfo& info = active.kernels->types[type];
  require(loaded.total_count == 0 && info.encodable && info.block_size == 1, "the program has no such output");
  loaded.program.output_type = type;
  loaded.program.output = output.data();
  nb::gil_scoped_release released;
  return active.kernels->evaluate(loaded.program, 0, count, nullptr);
}

// Each row's totals, end to end.
std::vector<double> totals(const nb::bytes& code, std::string_view working, const Objects& inputs, const Names& types,
                           uint32_t rows, size_t length) {
  size_t count;
  require(!__builtin_mul_overflow(rows, length, &count), "there are too many elements");
  const Loaded loaded(code, working, inputs, types, count);
  require(!loaded.stores, "the program has no such output");
  std::vector<double> sums(rows * loaded.total_count);
  nb::gil_scoped_release released;
  for (size_t row = 0; row < rows; ++row) {
    active.kernels->evaluate(loaded.program, row * length, (row + 1) * length, sums.data() + row * loaded.total_count);
  }
  return sums;
}

void multiply(nb::handle left_object, nb::handle right_object, size_t right_pitch, nb::handle output_object, size_t rows,
              std::string_view working, bool accumulates) {
  const Bytes left(left_object, PyBUF_SIMPLE), right(right_object, PyBUF_SIMPLE), output(output_object, PyBUF_WRITABLE);
  const size_t width = is_double(working) ? 8 : 4;
  require(rows > 0 && left.size() / width % rows == 0 && output.size() / width % rows == 0, "a matrix ends inside a row");
  const size_t depth = left.size() / width / rows, columns = output.size() / width / rows, available = right.size() / width;
  require(depth > 0 && columns > 0 && columns <= std::min(right_pitch, available) &&
              depth - 1 <= (available - columns) / right_pitch,
          "the matrices don't match");
  nb::gil_scoped_release released;
  active.kernels->multiply({left.data(), right.data(), output.data(), rows, depth, columns, right_pitch, width == 8, accumulates});
}

void uniform(uint64_t key, uint64_t start, nb::handle object) {
  const Bytes values(object, PyBUF_WRITABLE);
  nb::gil_scoped_release released;
  active.kernels->uniform(key, start, values.data(), values.size() / sizeof(float));
}

// A histogram of one digit of 32-bit words, which several threads may add to.
class Tally {
 public:
  Tally(uint32_t prefix, int shift, int width) : prefix_(prefix), shift_(shift), width_(width) {
    require(shift >= 0 && shift < 32 && width >= 0 && width <= 16 && shift + width <= 32, "there is no such digit");
    counts_.resize(size_t{1} << width);
  }

  // Gives how many of these words have the prefix, and zero as their digit.
  uint32_t add(nb::handle object) {
    const Bytes words(object, PyBUF_SIMPLE);
    require(words.size() / 4 <= UINT32_MAX, "there are too many words");
    std::vector<uint32_t> own;
    {
      nb::gil_scoped_release released;
      own.resize(counts_.size());
      active.kernels->tally(words.data(), words.size() / 4, prefix_, shift_, width_, own.data());
    }
    for (size_t digit = 0; digit < own.size(); ++digit) counts_[digit] += own[digit];  // which the GIL guards
    return own[0];
  }

  // The digit of the word at this place from the largest, counting from 1. Then its place among those with that digit,
  // and how many they are.
  nb::tuple locate(uint64_t place) const {
    size_t digit = counts_.size() - 1;
    while (digit > 0 && place > counts_[digit]) place -= counts_[digit--];
    return nb::make_tuple(digit, place, counts_[digit]);
  }

 private:
  uint32_t prefix_;
  int shift_, width_;
  std::vector<uint64_t> counts_;
};

}  // namespace

void bind_arithmetic(nb::module_& module) {
  module.def("evaluate", evaluate);
  module.def("totals", totals);
  module.def("multiply", multiply);
  module.def("uniform", uniform);
  nb::class_<Tally>(module, "Tally").def(nb::init<uint32_t, int, int>()).def("add", &Tally::add).def("locate", &Tally::locate);
}

}  // namespace tensorsmith
