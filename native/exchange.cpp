#include "exchange.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <memory>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace nb = nanobind;

namespace tensorsmith {
namespace {

// ---- The buffer protocol

struct ForeignMemory {
  uintptr_t address;
  Py_ssize_t size;
  bool readonly;
  nb::object keep_alive;
};

int get_foreign_buffer(PyObject* self, Py_buffer* view, int flags) {
  const ForeignMemory* memory = nb::inst_ptr<ForeignMemory>(self);
  return PyBuffer_FillInfo(view, self, reinterpret_cast<void*>(memory->address), memory->size, memory->readonly, flags);
}

nb::object checked(PyObject* created) {
  if (!created) throw nb::python_error();
  return nb::steal(created);
}

nb::object view_memory(uintptr_t address, Py_ssize_t size, nb::object keep_alive, bool readonly) {
  if (size < 0 || (address == 0 && size > 0)) throw nb::value_error("there is no memory at that address");
  alignas(64) static char nothing;  // a memoryview needs an address even if it is empty
  if (address == 0) address = reinterpret_cast<uintptr_t>(&nothing);
  return checked(PyMemoryView_FromObject(nb::cast(ForeignMemory{address, size, readonly, keep_alive}).ptr()));
}

uintptr_t address_of(nb::handle object) {
  Py_buffer view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_STRIDED_RO) != 0) throw nb::python_error();
  const auto address = reinterpret_cast<uintptr_t>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

// Python 3.11 ignores a class's __buffer__ method. This base class calls it, as 3.12 does.
int get_exported_buffer(PyObject* self, Py_buffer* view, int flags) {
  view->obj = nullptr;
  PyObject* exported = PyObject_CallMethod(self, "__buffer__", "i", flags);
  if (!exported) return -1;
  const int status = Py_IS_TYPE(exported, &PyMemoryView_Type) ? PyObject_GetBuffer(exported, view, flags) : -1;
  if (status != 0 && !PyErr_Occurred()) PyErr_SetString(PyExc_TypeError, "__buffer__ must return a memoryview");
  Py_DECREF(exported);
  return status;
}

// ---- DLPack. The structures are those of its ABI, version 1.

struct Description {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Unversioned {
  static constexpr const char *kName = "dltensor", *kUsedName = "used_dltensor";
  Description tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char *kName = "dltensor_versioned", *kUsedName = "used_dltensor_versioned";
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  Description tensor;
};

constexpr uint64_t kReadOnly = 1, kIsCopied = 2;

using Integers = std::vector<int64_t>;
using Device = std::pair<int32_t, int32_t>;
using ElementType = std::tuple<uint8_t, uint8_t, uint16_t>;  // code, bits, lanes

template <class Managed>
struct Export {
  Managed managed{};
  Integers shape, strides;
  PyObject* keep_alive = nullptr;
};

template <class Managed>
void release(Managed* managed) {
  if (managed->deleter) managed->deleter(managed);
}

template <class Managed>
nb::object to_capsule(nb::object keep_alive, uintptr_t address, Device device, ElementType type, Integers shape,
                      Integers strides, uint64_t flags) {
  if (shape.size() != strides.size()) throw nb::value_error("the shape and the strides don't match");
  std::unique_ptr<Export<Managed>> owned(new Export<Managed>{{}, std::move(shape), std::move(strides)});
  Managed& managed = owned->managed;
  const auto [code, bits, lanes] = type;
  managed.tensor = {reinterpret_cast<void*>(address), device.first, device.second, int32_t(owned->shape.size()),
                    code, bits, lanes, owned->shape.data(), owned->strides.data(), 0};
  if constexpr (std::is_same_v<Managed, Versioned>) {
    managed.major = managed.minor = 1;
    managed.flags = flags;
  }
  managed.context = owned.get();
  // A consumer may call this from any thread, and even after the interpreter has gone.
  managed.deleter = [](Managed* self) {
    const std::unique_ptr<Export<Managed>> finished(static_cast<Export<Managed>*>(self->context));
    if (!Py_IsInitialized()) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    Py_XDECREF(finished->keep_alive);
    PyGILState_Release(state);
  };
  nb::object capsule = checked(PyCapsule_New(&managed, Managed::kName, [](PyObject* self) {
    if (!PyCapsule_IsValid(self, Managed::kName)) return;  // a consumer renamed it, and so owns it
    release(static_cast<Managed*>(PyCapsule_GetPointer(self, Managed::kName)));
  }));
  owned.release()->keep_alive = keep_alive.release().ptr();
  return capsule;
}

nb::object to_dlpack(nb::object keep_alive, uintptr_t address, Device device, ElementType type, Integers shape,
                     Integers strides, bool versioned, bool readonly, bool copied) {
  const uint64_t flags = (readonly ? kReadOnly : 0) | (copied ? kIsCopied : 0);
  const auto make = versioned ? to_capsule<Versioned> : to_capsule<Unversioned>;
  return make(keep_alive, address, device, type, std::move(shape), std::move(strides), flags);
}

template <class Managed>
nb::tuple consume(nb::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::kName));
  if (!managed) throw nb::python_error();
  bool readonly = false;
  if constexpr (std::is_same_v<Managed, Versioned>) {
    if (managed->major != 1) throw nb::buffer_error("the array uses an unknown version of DLPack");
    readonly = managed->flags & kReadOnly;
  }
  const nb::capsule keep_alive(managed, [](void* self) noexcept { release(static_cast<Managed*>(self)); });
  PyCapsule_SetName(capsule.ptr(), Managed::kUsedName);
  const Description& tensor = managed->tensor;
  return nb::make_tuple(keep_alive, reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset,
                        Device{tensor.device_type, tensor.device_id}, ElementType{tensor.code, tensor.bits, tensor.lanes},
                        Integers(tensor.shape, tensor.shape + tensor.rank),
                        Integers(tensor.strides, tensor.strides + (tensor.strides ? tensor.rank : 0)), readonly);
}

nb::tuple from_dlpack(nb::handle capsule) {
  return PyCapsule_IsValid(capsule.ptr(), Versioned::kName) ? consume<Versioned>(capsule) : consume<Unversioned>(capsule);
}

}  // namespace

void bind_exchange(nb::module_& module) {
  static PyType_Slot foreign_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_foreign_buffer)}, {0, nullptr}};
  nb::class_<ForeignMemory>(module, "ForeignMemory", nb::type_slots(foreign_slots));

  static PyType_Slot exporter_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_exported_buffer)}, {0, nullptr}};
  static PyType_Spec exporter = {"tensorsmith._native.BufferExporter", sizeof(PyObject), 0,
                                 Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, exporter_slots};
  module.attr("BufferExporter") = checked(PyType_FromSpec(&exporter));

  module.def("view_memory", view_memory, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("address_of", address_of);
  module.def("to_dlpack", to_dlpack);
  module.def("from_dlpack", from_dlpack);
}

}  // namespace tensorsmith
