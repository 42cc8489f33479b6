// The Python binding. Each function checks its extents, releases the GIL and calls one kernel.
#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <vector>

#include "binding.h"
#include "exchange.h"
#include "file_io.h"

namespace tensorsmith {
namespace {

using Integers = std::vector<int64_t>;

// `names` are in the order of the enumeration.
template <class Enum>
Enum named(std::string_view name, std::initializer_list<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "there is no such variant of this kernel");
  return Enum(found - names.begin());
}

int64_t cast(nb::handle source_object, std::string_view from_name, nb::handle target_object,
             std::string_view to_name, bool saturate) {
  const Bytes source(source_object, PyBUF_SIMPLE), target(target_object, PyBUF_WRITABLE);
  const int from = type_id(from_name), to = type_id(to_name);
  const size_t count = element_count(from, source);
  require(count == element_count(to, target), "the buffers hold different numbers of elements");
  require(active.kernels->types[to].encodable, "this dtype can only be decoded");
  nb::gil_scoped_release released;
  return active.kernels->cast(from, source.data(), to, target.data(), count, saturate);
}

// As cast(), from rows of float32. `importance` has a float32 for each column.
int64_t weighted_cast(nb::handle source_object, nb::handle importance_object, nb::handle target_object,
                      std::string_view to_name) {
  const Bytes source(source_object, PyBUF_SIMPLE), importance(importance_object, PyBUF_SIMPLE),
      target(target_object, PyBUF_WRITABLE);
  const int float32 = type_id("float32"), to = type_id(to_name);
  const size_t count = element_count(float32, source), columns = element_count(float32, importance);
  require(count == element_count(to, target), "the buffers hold different numbers of elements");
  const TypeInfo& type = active.kernels->types[to];
  require(type.encodable && is_quantised(type.block_size), "this dtype takes no importance");
  require(columns > 0 && columns % type.block_size == 0 && count % columns == 0,
          "the buffers don't hold whole rows of blocks");
  nb::gil_scoped_release released;
  return active.kernels->encode_blocks(source.data(), to, target.data(), count, {importance.data(), columns});
}

// Requires that every item of a non-empty view lies inside `bytes`. Units are items.
void require_inside(const Bytes& bytes, const Integers& shape, const Integers& strides, int64_t offset,
                    size_t item_bytes) {
  int64_t lowest = offset, highest = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    int64_t reach;
    int64_t& end = strides[axis] < 0 ? lowest : highest;
    require(!__builtin_mul_overflow(shape[axis] - 1, strides[axis], &reach) && !__builtin_add_overflow(end, reach, &end),
            "the view reaches outside its buffer");
  }
  require(lowest >= 0 && size_t(highest) < bytes.size() / item_bytes, "the view reaches outside its buffer");
}

void copy(const Integers& shape, size_t item_bytes, nb::handle source_object, const Integers& source_strides,
          int64_t source_offset, nb::handle target_object, const Integers& target_strides, int64_t target_offset) {
  const Bytes source(source_object, PyBUF_SIMPLE), target(target_object, PyBUF_WRITABLE);
  require(item_bytes > 0 && shape.size() <= kMaxRank && source_strides.size() == shape.size() &&
              target_strides.size() == shape.size(),
          "the shape and the strides don't match");
  for (const int64_t length : shape) {
    require(length >= 0, "a length is negative");
    if (length == 0) return;
  }
  require_inside(source, shape, source_strides, source_offset, item_bytes);
  require_inside(target, shape, target_strides, target_offset, item_bytes);
  Axis axes[kMaxRank];
  for (size_t i = 0; i < shape.size(); ++i) {
    const int64_t scale = shape[i] > 1 ? item_bytes : 0;  // the stride of a lone item is unchecked
    axes[i] = {shape[i], source_strides[i] * scale, target_strides[i] * scale};
  }
  nb::gil_scoped_release released;
  active.kernels->copy(source.data() + source_offset * item_bytes, target.data() + target_offset * item_bytes, axes,
                       int(shape.size()), item_bytes);
}

void swap_bytes(nb::handle object, size_t width) {
  const Bytes data(object, PyBUF_WRITABLE);
  require(width > 0 && width <= 8 && data.size() % width == 0, "the buffer ends inside a word");
  nb::gil_scoped_release released;
  active.kernels->swap_bytes(data.data(), data.size() / width, width);
}

uint32_t crc32c(nb::handle object) {
  const Bytes data(object, PyBUF_SIMPLE);
  nb::gil_scoped_release released;
  return active.kernels->crc32c(data.data(), data.size());
}

void negate(nb::handle object, size_t width, size_t step, bool is_float) {
  const Bytes data(object, PyBUF_WRITABLE);
  require(width > 0 && width <= 8 && step >= width, "a word is 1 to 8 bytes, and words don't overlap");
  const size_t count = data.size() < width ? 0 : (data.size() - width) / step + 1;
  nb::gil_scoped_release released;
  active.kernels->negate(data.data(), count, width, step, is_float);
}

void scale(nb::handle object, const Integers& extent, const Integers& blocks, const Integers& skipped,
           nb::handle scales_object, nb::handle zeros_object, std::string_view operation_name) {
  const auto operation = named<Operation>(operation_name, {"multiply", "divide", "add"});
  const Bytes data(object, PyBUF_WRITABLE), scales(scales_object, PyBUF_SIMPLE), zeros(zeros_object, PyBUF_SIMPLE);
  require(extent.size() == 3 && blocks.size() == 3 && skipped.size() == 3, "the box must have three axes");
  ScaledAxis axes[3];
  size_t data_bytes = sizeof(float), scale_bytes = sizeof(double);
  for (int i = 0; i < 3; ++i) {
    require(extent[i] > 0 && skipped[i] >= 0 && skipped[i] < blocks[i] && blocks[i] <= int64_t{1} << 62 &&
                !__builtin_mul_overflow(data_bytes, extent[i], &data_bytes),
            "the box or its blocks are malformed");
    axes[i] = {size_t(extent[i]), size_t(blocks[i]), size_t(skipped[i])};
    scale_bytes *= axes[i].block_count();
  }
  require(data.size() == data_bytes && scales.size() == scale_bytes && (zeros.size() == 0 || zeros.size() == scale_bytes),
          "the buffers don't match the box");
  nb::gil_scoped_release released;
  active.kernels->scale(data.data(), axes, scales.data(), zeros.size() ? zeros.data() : nullptr, operation);
}

// Each row starts at a byte of its own.
void unpack(nb::handle packed_object, nb::handle fields_object, size_t rows, int bits, std::string_view order_name) {
  const Bytes packed(packed_object, PyBUF_SIMPLE), fields(fields_object, PyBUF_WRITABLE);
  const auto order = named<FieldOrder>(order_name, {"low first", "high first", "evens first"});
  require(bits >= 1 && bits <= 8 && (bits == 4 || order == FieldOrder::kLowFirst), "there are no such fields");
  require(rows > 0 && packed.size() % rows == 0 && fields.size() % rows == 0, "the buffers end inside a row");
  const size_t row_bytes = packed.size() / rows, count = fields.size() / rows;
  require(count * bits <= 8 * row_bytes && (order != FieldOrder::kEvensFirst || count % 8 == 0), "a row is too short");
  nb::gil_scoped_release released;
  for (size_t row = 0; row < rows; ++row) {
    active.kernels->unpack(packed.data() + row * row_bytes, fields.data() + row * count, count, bits, order);
  }
}

void look_up(nb::handle codes_object, nb::handle table_object, nb::handle values_object) {
  const Bytes codes(codes_object, PyBUF_SIMPLE), table(table_object, PyBUF_SIMPLE), values(values_object, PyBUF_WRITABLE);
  float padded[256] = {};
  require(table.size() <= sizeof padded && values.size() == sizeof(float) * codes.size(), "the buffers don't match");
  memcpy(padded, table.data(), table.size());
  nb::gil_scoped_release released;
  active.kernels->look_up(codes.data(), padded, table.size() / sizeof(float), values.data(), codes.size());
}

int matrix_type(std::string_view name) {
  require(name == "float16" || name == "bfloat16" || name == "float32", "this kernel takes no such dtype");
  return type_id(name);
}

// Without `groups`, each `group_size` inputs make one. Gives None if an input's group has no scale, and
// otherwise whether the dtype holds every value.
nb::object decode_columns(nb::handle words_object, size_t bits, size_t outputs, nb::handle groups_object, size_t group_size,
                          nb::handle scales_object, nb::handle zeros_object, nb::handle values_object,
                          std::string_view type_name) {
  const Bytes words(words_object, PyBUF_SIMPLE), given(groups_object, PyBUF_SIMPLE), scales(scales_object, PyBUF_SIMPLE),
      zeros(zeros_object, PyBUF_SIMPLE), values(values_object, PyBUF_WRITABLE);
  const int type = matrix_type(type_name);
  const size_t count = element_count(type, values);
  require(bits >= 1 && bits <= 8 && outputs > 0 && count >= outputs, "there is nothing to decode");
  const size_t inputs = count / outputs, group_count = scales.size() / 4 / outputs;
  require(words.size() / 4 / outputs >= (inputs * bits + 31) / 32 && zeros.size() == scales.size() &&
              (given.size() ? given.size() == 4 * inputs : group_size > 0),
          "the buffers don't match");
  std::vector<uint32_t> groups(inputs);  // a copy, which can't change once it is checked
  for (size_t i = 0; i < inputs && !given.size(); ++i) groups[i] = uint32_t(i / group_size);
  if (given.size()) memcpy(groups.data(), given.data(), given.size());
  if (*std::max_element(groups.begin(), groups.end()) >= group_count) return nb::none();

  // A strip of float32 stays in the cache until it is cast, as the whole wouldn't.
  const size_t strip = std::min<size_t>(16, outputs), row_bytes = inputs * active.kernels->types[type].block_bytes;
  std::vector<uint8_t> decoded(4 * strip * inputs);
  const int float32 = type_id("float32");
  bool fits = true;
  {
    nb::gil_scoped_release released;
    for (size_t top = 0; top < outputs && fits; top += strip) {
      const size_t height = std::min(strip, outputs - top), skipped = 4 * top;
      active.kernels->decode_columns({words.data() + skipped, inputs, height, bits, outputs, groups.data(),
                                      scales.data() + skipped, zeros.data() + skipped},
                                     decoded.data());
      fits = active.kernels->cast(float32, decoded.data(), type, values.data() + top * row_bytes, height * inputs, false) < 0;
    }
  }
  return nb::bool_(fits);
}

// Gives the sums of the squared errors and of the squares, or None if a value isn't finite.
nb::object quantize(nb::handle matrix_object, std::string_view type_name, size_t rows, size_t block_rows,
                    size_t block_columns, std::string_view code_name, float global_scale, nb::handle codes_object,
                    nb::handle scales_object) {
  const Bytes matrix(matrix_object, PyBUF_SIMPLE), codes(codes_object, PyBUF_WRITABLE), scales(scales_object, PyBUF_WRITABLE);
  const int type = matrix_type(type_name);
  const auto code = named<Code>(code_name, {"float8", "int8", "offset int8", "offset int4", "nvfp4", "mxfp4"});
  const size_t count = element_count(type, matrix);
  require(rows > 0 && count > 0 && count % rows == 0, "the matrix ends inside a row");
  const size_t columns = count / rows;
  block_rows = std::min(block_rows, rows);
  if (block_columns >= columns) block_columns = std::max(columns, kNarrowestBlock);
  const bool is_float4 = code == Code::kNvFloat4 || code == Code::kMxFloat4;
  const bool is_packed = is_float4 || code == Code::kOffsetInt4;
  require(block_rows > 0 && block_columns >= kNarrowestBlock && !(is_packed && (columns | block_columns) % 2),
          "the blocks are malformed");
  const size_t blocks = (rows + block_rows - 1) / block_rows * ((columns + block_columns - 1) / block_columns);
  const size_t scale_bytes = is_float4 ? 1 : active.kernels->types[type].block_bytes;
  require(codes.size() == count / (is_packed ? 2 : 1) && scales.size() == blocks * scale_bytes, "the buffers don't match");
  QuantizationError error;
  {
    nb::gil_scoped_release released;
    error = active.kernels->quantize(
        type, {code, matrix.data(), rows, columns, block_rows, block_columns, global_scale, codes.data(), scales.data()});
  }
  if (!error.is_finite) return nb::none();
  return nb::make_tuple(error.squared_error, error.squares);
}

double largest_magnitude(nb::handle object, std::string_view name) {
  const Bytes data(object, PyBUF_SIMPLE);
  const int type = matrix_type(name);
  const size_t count = element_count(type, data);
  nb::gil_scoped_release released;
  return active.kernels->largest_magnitude(type, data.data(), count);
}

nb::tuple compare(nb::handle object_a, std::string_view name_a, nb::handle object_b, std::string_view name_b,
                  double relative, double absolute, bool equal_nan) {
  const Bytes a(object_a, PyBUF_SIMPLE), b(object_b, PyBUF_SIMPLE);
  const int type_a = type_id(name_a), type_b = type_id(name_b);
  const size_t count = element_count(type_a, a);
  require(count == element_count(type_b, b), "the buffers hold different numbers of elements");
  Comparison found;
  {
    nb::gil_scoped_release released;
    found = active.kernels->compare(type_a, a.data(), type_b, b.data(), count, {relative, absolute, equal_nan});
  }
  return nb::make_tuple(found.mismatches, found.first_mismatch, found.finite, found.max_abs, found.max_abs_at,
                        found.max_rel, found.max_rel_at, found.squared_error, found.dot, found.squares_a, found.squares_b);
}

nb::tuple summarize(nb::handle object, std::string_view name) {
  const Bytes data(object, PyBUF_SIMPLE);
  const int type = type_id(name);
  const size_t count = element_count(type, data);
  Summary found;
  {
    nb::gil_scoped_release released;
    found = active.kernels->summarize(type, data.data(), count);
  }
  return nb::make_tuple(found.finite, found.zeros, found.nans, found.infinities, nb::make_tuple(found.min[0], found.min[1]),
                        nb::make_tuple(found.max[0], found.max[1]), found.mean, found.deviations);
}

nb::tuple follow(nb::handle object, std::string_view name, nb::handle earlier_object, std::string_view earlier_name) {
  const Bytes data(object, PyBUF_SIMPLE), earlier(earlier_object, PyBUF_SIMPLE);
  const int type = type_id(name), earlier_type = type_id(earlier_name);
  const size_t count = element_count(type, data);
  require(count == element_count(earlier_type, earlier), "the buffers hold different numbers of elements");
  Update found;
  {
    nb::gil_scoped_release released;
    found = active.kernels->follow(type, data.data(), earlier_type, earlier.data(), count);
  }
  return nb::make_tuple(found.nans, found.first_nan, found.infinities, found.first_infinity, found.squares, found.max_abs,
                        found.squared_change, found.max_change, found.max_change_at);
}

std::vector<uint64_t> histogram(nb::handle object, std::string_view name, double low, double high, size_t bins) {
  const Bytes data(object, PyBUF_SIMPLE);
  const int type = type_id(name);
  const size_t count = element_count(type, data);
  require(bins > 0, "a histogram needs a bin");
  std::vector<uint64_t> counts(bins);
  nb::gil_scoped_release released;
  active.kernels->histogram(type, data.data(), count, low, high, counts.data(), bins);
  return counts;
}

bool same_bytes(nb::handle object_a, nb::handle object_b) {
  const Bytes a(object_a, PyBUF_SIMPLE), b(object_b, PyBUF_SIMPLE);
  nb::gil_scoped_release released;
  return a.size() == b.size() && memcmp(a.data(), b.data(), a.size()) == 0;
}

void require_runs_fill(const Bytes& target, const Integers& offsets, const Integers& sizes) {
  require(offsets.size() == sizes.size(), "each run needs an offset and a size");
  size_t left = target.size();
  for (size_t i = 0; i < sizes.size(); ++i) {
    require(offsets[i] >= 0 && sizes[i] >= 0 && size_t(sizes[i]) <= left, "the runs don't fit in the buffer");
    left -= sizes[i];
  }
  require(left == 0, "the runs don't fill the buffer");
}

void copy_runs(nb::handle source_object, const Integers& offsets, const Integers& sizes, nb::handle target_object) {
  const Bytes source(source_object, PyBUF_SIMPLE), target(target_object, PyBUF_WRITABLE);
  require_runs_fill(target, offsets, sizes);
  for (size_t i = 0; i < sizes.size(); ++i) {
    require(size_t(offsets[i]) + size_t(sizes[i]) <= source.size(), "a run reaches outside its buffer");
  }
  nb::gil_scoped_release released;
  uint8_t* next = target.data();
  for (size_t i = 0; i < sizes.size(); next += sizes[i++]) memcpy(next, source.data() + offsets[i], sizes[i]);
}

// Gives the file's version, or None if the file ended first. Asking from Python would trade the GIL once more.
nb::object read_runs(intptr_t file, const Integers& offsets, const Integers& sizes, nb::handle target_object) {
  const Bytes target(target_object, PyBUF_WRITABLE);
  require_runs_fill(target, offsets, sizes);
  int status = 0;
  FileVersion version{};
  {
    nb::gil_scoped_release released;
    uint8_t* next = target.data();
    for (size_t i = 0; i < sizes.size() && status == 0; next += sizes[i++]) {
      status = read_exactly(file, offsets[i], sizes[i], next);
    }
    // Afterwards, since a write sets the file's time before it changes any byte.
    if (status == 0) status = read_version(file, version);
  }
  if (status > 0) {
    errno = status;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  if (status == kEndOfFile) return nb::none();
  return nb::make_tuple(version.size, version.modified);
}

nb::list instruction_sets() {
  nb::list names;
  for (const InstructionSet& set : supported_instruction_sets()) names.append(set.name);
  return names;
}

void use_instruction_set(std::string_view name) {
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (name != set.name) continue;
    active = set;
    return;
  }
  throw nb::value_error("this processor lacks that instruction set");
}

}  // namespace
}  // namespace tensorsmith

NB_MODULE(_native, module) {
  using namespace tensorsmith;
  nb::set_leak_warnings(false);  // another library may still hold our memory at exit, which is no fault
  module.def("instruction_sets", instruction_sets);
  module.def("instruction_set", [] { return active.name; });
  module.def("use_instruction_set", use_instruction_set);
  module.def("can_decode", [](std::string_view name) { return type_id(name) >= 0; });
  module.def("can_encode", [](std::string_view name) {
    return type_id(name) >= 0 && active.kernels->types[type_id(name)].encodable;
  });
  module.def("cast", cast);
  module.def("weighted_cast", weighted_cast);
  module.def("copy", copy);
  module.def("copy_runs", copy_runs);
  module.def("swap_bytes", swap_bytes);
  module.def("crc32c", crc32c);
  module.def("negate", negate);
  module.def("scale", scale);
  module.def("unpack", unpack);
  module.def("look_up", look_up);
  module.def("decode_columns", decode_columns);
  module.def("quantize", quantize);
  module.def("largest_magnitude", largest_magnitude);
  module.def("compare", compare);
  module.def("summarize", summarize);
  module.def("follow", follow);
  module.def("histogram", histogram);
  module.def("same_bytes", same_bytes);
  module.def("read_runs", read_runs);
  bind_arithmetic(module);
  bind_exchange(module);
}
