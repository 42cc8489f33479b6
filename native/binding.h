// What the files of the Python binding share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"

namespace tensorsmith {

namespace nb = nanobind;

inline InstructionSet active = supported_instruction_sets().back();

inline void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

// The bytes of a Python object, pinned for as long as this lives.
class Bytes {
 public:
  Bytes(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Bytes(const Bytes&) = delete;
  ~Bytes() { PyBuffer_Release(&view_); }

  uint8_t* data() const { return static_cast<uint8_t*>(view_.buf); }
  size_t size() const { return view_.len; }

 private:
  Py_buffer view_;
};

inline int type_id(std::string_view name) {
  for (int id = 0; id < active.kernels->type_count; ++id) {
    if (name == active.kernels->types[id].name) return id;
  }
  return -1;
}

inline size_t element_count(int type, const Bytes& bytes) {
  require(type >= 0, "there is no kernel for this dtype");
  const TypeInfo& info = active.kernels->types[type];
  require(bytes.size() % info.block_bytes == 0, "the buffer ends inside an element");
  return bytes.size() / info.block_bytes * info.block_size;
}

void bind_arithmetic(nb::module_& module);

}  // namespace tensorsmith
