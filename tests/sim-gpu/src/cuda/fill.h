// The one kernel that computes: PyTorch's fill, for small tensors. Flags such as GradScaler's
// "found inf" would otherwise hold stale bytes, and jobs would skip steps at random.
#pragma once
#include <cstring>
#include <string_view>

namespace simgpu {

// The element size if `name` is at::native::vectorized_elementwise_kernel<_, FillFunctor<T>, _>
// for a built-in T, else 0.
inline size_t fill_element_size(std::string_view name) {
  constexpr std::string_view kKernel = "_ZN2at6native29vectorized_elementwise_kernelI";
  constexpr std::string_view kFunctor = "11FillFunctorI";
  const size_t functor = name.find(kFunctor);
  if (name.substr(0, kKernel.size()) != kKernel || functor == name.npos) return 0;
  const std::string_view type = name.substr(functor + kFunctor.size(), 1);
  if (type == "b" || type == "a" || type == "h") return 1;
  if (type == "f" || type == "i") return 4;
  if (type == "d" || type == "l") return 8;
  return 0;
}

// The kernel's arguments are the element count, the value and the output pointer.
inline void run_fill(size_t element_size, void **arguments) {
  constexpr int kMostElements = 64;
  const int count = *static_cast<int *>(arguments[0]);
  if (count > kMostElements) return;
  char *output = *static_cast<char **>(arguments[2]);
  for (int i = 0; i < count; i++) memcpy(output + i * element_size, arguments[1], element_size);
}

}  // namespace simgpu
