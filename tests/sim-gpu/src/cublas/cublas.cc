// cuBLAS: each product is one driver launch on the handle's stream.
#include "common/no_half_types.h"
// Only after the above.
#include <cublas_v2.h>

#include "common/library_kernel.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t math_mode = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointer_mode = CUBLAS_POINTER_MODE_HOST;
};

namespace {

constexpr char kSingle[] = "simulated_sgemm_128x64";
constexpr char kDouble[] = "simulated_dgemm_128x64";
constexpr char kMixed[] = "simulated_s16816gemm_128x64";
constexpr char kVector[] = "simulated_gemv_kernel";
constexpr char kDot[] = "simulated_dot_kernel";

template <const char *name>
cublasStatus_t product(cublasHandle_t handle, int rows, int columns, int batches = 1) {
  static const CUfunction kernel = simgpu::library_kernel(name);
  if (!rows || !columns || !batches) return CUBLAS_STATUS_SUCCESS;
  const CUresult error = DRIVER(cuLaunchKernel)(kernel, (rows + 127) / 128, (columns + 63) / 64,
                                                batches, 128, 1, 1, 0, handle->stream, {}, {});
  return error ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

}  // namespace

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
  *handle = new cublasContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t, void *, size_t) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetSmCountTarget(cublasHandle_t, int) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math_mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) {
  *mode = handle->math_mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t mode) {
  handle->pointer_mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t *mode) {
  *mode = handle->pointer_mode;
  return CUBLAS_STATUS_SUCCESS;
}

// Defines the products of one precision.
#define PRODUCTS(letter, T, kernel)                                                              \
  cublasStatus_t cublas##letter##gemm_v2(cublasHandle_t handle, cublasOperation_t,               \
                                         cublasOperation_t, int m, int n, int, const T *,        \
                                         const T *, int, const T *, int, const T *, T *, int) {  \
    return product<kernel>(handle, m, n);                                                        \
  }                                                                                              \
  cublasStatus_t cublas##letter##gemmStridedBatched(                                             \
      cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m, int n, int, const T *, \
      const T *, int, long long, const T *, int, long long, const T *, T *, int, long long,      \
      int batches) {                                                                             \
    return product<kernel>(handle, m, n, batches);                                               \
  }                                                                                              \
  cublasStatus_t cublas##letter##gemv_v2(cublasHandle_t handle, cublasOperation_t, int m, int,   \
                                         const T *, const T *, int, const T *, int, const T *,   \
                                         T *, int) {                                             \
    return product<kVector>(handle, m, 1);                                                       \
  }                                                                                              \
  cublasStatus_t cublas##letter##dot_v2(cublasHandle_t handle, int n, const T *, int, const T *, \
                                        int, T *) {                                              \
    return product<kDot>(handle, n, 1);                                                          \
  }

PRODUCTS(S, float, kSingle)
PRODUCTS(D, double, kDouble)

cublasStatus_t cublasSgemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m,
                             int n, int, const float *, const void *, cudaDataType, int,
                             const void *, cudaDataType, int, const float *, void *, cudaDataType,
                             int) {
  return product<kMixed>(handle, m, n);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int m,
                            int n, int, const void *, const void *, cudaDataType, int, const void *,
                            cudaDataType, int, const void *, void *, cudaDataType, int,
                            cublasComputeType_t, cublasGemmAlgo_t) {
  return product<kMixed>(handle, m, n);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t,
                                          cublasOperation_t, int m, int n, int, const void *,
                                          const void *, cudaDataType, int, long long, const void *,
                                          cudaDataType, int, long long, const void *, void *,
                                          cudaDataType, int, long long, int batches,
                                          cublasComputeType_t, cublasGemmAlgo_t) {
  return product<kMixed>(handle, m, n, batches);
}

cublasStatus_t cublasDotEx(cublasHandle_t handle, int n, const void *, cudaDataType, int,
                           const void *, cudaDataType, int, void *, cudaDataType, cudaDataType) {
  return product<kDot>(handle, n, 1);
}
