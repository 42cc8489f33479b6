// Sharing memory with other libraries: the parts that Python can't express.
#pragma once

#include <nanobind/nanobind.h>

namespace tensorsmith {

void bind_exchange(nanobind::module_& module);

}  // namespace tensorsmith
