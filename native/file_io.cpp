#include "file_io.h"

#include <algorithm>
#include <cerrno>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace tensorsmith {
namespace {

// The bytes read, or -1 with errno set.
int64_t read_some(intptr_t file, int64_t offset, size_t size, uint8_t* target) {
#ifdef _WIN32
  OVERLAPPED position{};
  position.Offset = DWORD(offset);
  position.OffsetHigh = DWORD(offset >> 32);
  DWORD got = 0;
  if (ReadFile(HANDLE(file), target, DWORD(size), &got, &position) || GetLastError() == ERROR_HANDLE_EOF) return got;
  errno = GetLastError() == ERROR_LOCK_VIOLATION ? EACCES : EIO;
  return -1;
#else
  return pread(int(file), target, size, offset);
#endif
}

}  // namespace

int read_exactly(intptr_t file, int64_t offset, size_t size, uint8_t* target) {
  constexpr size_t kLargestRead = size_t{1} << 30;  // macOS refuses 2 GiB and more
  while (size > 0) {
    const int64_t got = read_some(file, offset, std::min<size_t>(size, kLargestRead), target);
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

int read_version(intptr_t file, FileVersion& version) {
#ifdef _WIN32
  LARGE_INTEGER size;
  FILETIME time;
  if (!GetFileSizeEx(HANDLE(file), &size) || !GetFileTime(HANDLE(file), nullptr, nullptr, &time)) return EIO;
  version = {size.QuadPart, int64_t(uint64_t(time.dwHighDateTime) << 32 | time.dwLowDateTime)};
#else
  struct stat status;
  if (fstat(int(file), &status) != 0) return errno;
#ifdef __APPLE__
  const timespec time = status.st_mtimespec;
#else
  const timespec time = status.st_mtim;
#endif
  version = {status.st_size, int64_t(uint64_t(time.tv_sec) * 1000000000 + uint64_t(time.tv_nsec))};
#endif
  return 0;
}

}  // namespace tensorsmith
