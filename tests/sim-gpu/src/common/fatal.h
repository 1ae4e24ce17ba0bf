// Ends the process where real hardware would crash or hang, so that no test can overlook it.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <string>

namespace simgpu {

[[noreturn]] inline void fatal(const std::string &reason) {
  fprintf(stderr, "simgpu: fatal: %s\n", reason.c_str());
  abort();
}

}  // namespace simgpu
