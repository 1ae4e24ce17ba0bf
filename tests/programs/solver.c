// A CUDA program without PyTorch. Each round works on the host, launches ten kernels and waits.
#include <cuda_runtime_api.h>
#include <stdio.h>
#include <time.h>

void __cudaRegisterFunction(void **, const char *, char *, const char *, int, void *, void *,
                            void *, void *, int *);

static const char kernel;

static long now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

__attribute__((noinline)) void prepare_round(void) {
  for (long end = now_ns() + 6000000; now_ns() < end;) {
  }
}

int main(void) {
  __cudaRegisterFunction(NULL, &kernel, NULL, "_Z5relaxPf", -1, NULL, NULL, NULL, NULL, NULL);
  for (int round = 0;; round++) {
    prepare_round();
    for (int count = 0; count < 10; count++) {
      cudaLaunchKernel(&kernel, (dim3){8, 1, 1}, (dim3){32, 1, 1}, NULL, 0, 0);
    }
    cudaDeviceSynchronize();
    if (round == 0) puts("solving"), fflush(stdout);
  }
}
