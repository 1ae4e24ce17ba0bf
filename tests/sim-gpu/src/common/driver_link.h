// How the other stand-ins reach libcuda. Like NVIDIA's libraries, they load it on first use and
// call it through pointers to its exported entry points.
#pragma once
#include <dlfcn.h>

#include "common/fatal.h"
#include "common/shared.h"

namespace simgpu {

inline void *driver_symbol(const char *name) {
  static void *const library = dlopen("libcuda.so.1", RTLD_NOW);
  void *symbol = library ? dlsym(library, name) : nullptr;
  if (!symbol) fatal(std::string("the simulated libcuda.so.1 is missing or lacks ") + name);
  return symbol;
}

inline Shared &shared() {
  static Shared *const instance = static_cast<Shared *>(driver_symbol("simgpu_shared"));
  return *instance;
}

}  // namespace simgpu

// The entry point `name`, which has the signature of `like`.
#define DRIVER_LIKE(like, name)                                                                \
  ([] {                                                                                        \
    static const auto entry = reinterpret_cast<decltype(&like)>(simgpu::driver_symbol(#name)); \
    return entry;                                                                              \
  }())
#define DRIVER(name) DRIVER_LIKE(name, name)
