#include "file_io.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace tensorsmith {

int read_exactly(int descriptor, int64_t offset, size_t size, uint8_t* target) {
  constexpr size_t kLargestRead = size_t{1} << 30;  // macOS refuses 2 GiB and more
  while (size > 0) {
    const ssize_t got = pread(descriptor, target, std::min(size, kLargestRead), offset);
    if (got == 0) return kEndOfFile;
    if (got < 0) {
      if (errno == EINTR) continue;
      return errno;
    }
    target += got;
    offset += got;
    size -= got;
  }
  return 0;
}

}  // namespace tensorsmith
