// A CUDA program that obeys one command a read, `WORD NUMBER`, and answers each with a number.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(name) (strcmp(word, name) == 0)
#define CUPTI(name, ...) ((int (*)())dlsym(RTLD_DEFAULT, "cupti" #name))(__VA_ARGS__)

uint64_t simgpu_count(const char *what);
void __cudaRegisterFunction(void **, const char *, char *, const char *, int, void *, void *,
                            void *, void *, int *);
int cuDeviceGetUuid_v2(unsigned char *uuid, int device);
// A profiler that is linked to CUPTI, as PyTorch's is. The rival looks its functions up instead.
__attribute__((weak)) int cuptiSubscribe(), cuptiActivityRegisterCallbacks(), cuptiActivityEnable();

static const char kernel;
static char **arguments;
static long rival_bytes, rival_kernels;

static long launch(long count, cudaStream_t stream) {
  int device, failed = 0;
  while (count--) {
    cudaGetDevice(&device);
    failed |= cudaLaunchKernel(&kernel, (dim3){2, 3, 4}, (dim3){32, 1, 1}, NULL, 64, stream);
  }
  return failed;
}

static void *keep_launching(void *unused) {
  for (;; usleep(1000)) launch(5, 0);
  return NULL;
}

static void *serve(void *unused) { return (void *)launch(1, 0); }

static long thread_for_each(long requests) {
  pthread_t thread;
  int failed = 0;
  while (requests--) failed |= pthread_create(&thread, NULL, serve, NULL) || pthread_join(thread, NULL);
  return failed;
}

static long end_of_uuid(int device) {
  unsigned char uuid[16];
  return cuDeviceGetUuid_v2(uuid, device) ? -1 : uuid[14] << 8 | uuid[15];
}

static long transfer(void) {
  static char pageable[300];
  void *pinned, *device;
  return cudaMalloc(&device, 1000) | cudaMallocHost(&pinned, 1000) |
         cudaMemcpy(device, pageable, 300, cudaMemcpyHostToDevice) |
         cudaMemcpyAsync(pinned, device, 200, cudaMemcpyDeviceToHost, 0) |
         cudaMemsetAsync(device, 0, 100, 0);
}

static cudaStream_t stream;
static cudaGraphExec_t ready;

static long replay_again(long times) {
  int failed = 0;
  while (times--) failed |= cudaGraphLaunch(ready, stream);
  return failed;
}

static long replay(long count) {
  cudaGraph_t graph;
  cudaStreamCreate(&stream);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  launch(count, stream);
  cudaStreamEndCapture(stream, &graph);
  cudaGraphInstantiate(&ready, graph, 0);
  return replay_again(1);
}

static void rival_request(uint8_t **buffer, size_t *size, size_t *limit) {
  *buffer = malloc(*size = 1 << 16);
  *limit = 0;
}

// Frees whatever it is given, as NVIDIA's samples do.
static void rival_complete(void *context, uint32_t stream, uint8_t *buffer, size_t size, size_t used) {
  rival_bytes += used;
  for (int *record = NULL; !CUPTI(ActivityGetNextRecord, buffer, used, &record);) rival_kernels += *record == 10;
  free(buffer);
}

static uint64_t cycles(void) { return __builtin_ia32_rdtsc(); }

static long in_child(int executes) {
  int status;
  if (fork()) return wait(&status), status;
  if (executes) execl(arguments[0], arguments[0], "child", NULL);
  exit(0);
}

static long obey(const char *word, long number) {
  pthread_t thread;
  void *subscriber;
  if (IS("launch")) return launch(number, 0);
  if (IS("keep-launching")) return pthread_create(&thread, NULL, keep_launching, NULL);
  if (IS("serve")) return thread_for_each(number);
  if (IS("uuid")) return end_of_uuid(number);
  if (IS("transfer")) return transfer();
  if (IS("replay")) return replay(number);
  if (IS("replay-again")) return replay_again(number);
  if (IS("sync")) return cudaDeviceSynchronize();
  if (IS("fork")) return in_child(0);
  if (IS("spawn")) return in_child(1);
  if (IS("exec")) return puts("0"), execv(arguments[0], arguments);
  if (IS("exit")) puts("0"), exit(0);
  if (IS("vanish")) puts("0"), _exit(0);
  if (IS("rival-subscribes")) return CUPTI(Subscribe, &subscriber, cycles, NULL);
  if (IS("rival-sets-clock")) return CUPTI(ActivityRegisterTimestampCallback, cycles);
  if (IS("rival-starts")) {
    return CUPTI(ActivityRegisterCallbacks, rival_request, rival_complete) | CUPTI(ActivityEnable, 10);
  }
  if (IS("rival-flushes")) return rival_bytes = 0, CUPTI(ActivityFlushAll, 1), rival_bytes;
  if (IS("profiler-subscribes")) return cuptiSubscribe(&subscriber, cycles, NULL);
  if (IS("profiler-starts")) {
    return cuptiActivityRegisterCallbacks(rival_request, rival_complete) || cuptiActivityEnable(10);
  }
  if (IS("profiler-counts")) return CUPTI(ActivityFlushAll, 1), rival_kernels;
  return simgpu_count(word);
}

int main(int count, char **words) {
  arguments = words;
  setlinebuf(stdout);
  __cudaRegisterFunction(NULL, &kernel, NULL, "_Z4axpyPf", -1, NULL, NULL, NULL, NULL, NULL);
  if (count > 1) return launch(7, 0) | simgpu_count("cupti_active");
  // Not stdio: a thread inside it holds a lock, and this is the only one to inject into.
  char line[100], word[100];
  for (ssize_t length; (length = read(0, line, sizeof line - 1)) > 0;) {
    line[length] = 0;
    long number = 0;
    sscanf(line, "%s %ld", word, &number);
    printf("%ld\n", obey(word, number));
  }
}
