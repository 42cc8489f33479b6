// The system calls made from native code. A column-major tensor is read as millions of
// short runs, and a Python loop would spend most of its time handing the GIL back and forth.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorsmith {

constexpr int kEndOfFile = -1;

// `file` is a descriptor, or on Windows a handle.
// Fills `target` with `size` bytes from `offset`. Returns 0, an errno value or kEndOfFile.
int read_exactly(intptr_t file, int64_t offset, size_t size, uint8_t* target);

// What a write changes. `modified` counts nanoseconds, or on Windows hundreds of them.
struct FileVersion {
  int64_t size;
  int64_t modified;
};

// Returns 0 or an errno value.
int read_version(intptr_t file, FileVersion& version);

}  // namespace tensorsmith
