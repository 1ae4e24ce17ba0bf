// A CUPTI client that runs a script of single steps, given as arguments, and prints what it sees
// as JSON lines. The tests hold the expectations.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <cupti.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

uint64_t simgpu_count(const char *what);
void __cudaRegisterFunction(void **, const char *, char *, const char *, int, void *, void *,
                            void *, void *, int *);

#define PRINT(event, format, ...) printf("{\"event\":\"" event "\"," format "}\n", __VA_ARGS__)

static CUptiResult (*next_record)(uint8_t *, size_t,
                                  CUpti_Activity **) = cuptiActivityGetNextRecord;
static size_t buffer_bytes = 1 << 20;
static int flush_in_callback, finalize_site = -1;
static CUpti_SubscriberHandle subscriber;
static const char stub;
static cudaStream_t stream;
static cudaGraphExec_t graph;

static void print_record(const CUpti_Activity *record) {
  const CUpti_ActivityKernel9 *kernel = (const void *)record;
  const CUpti_ActivityMemcpy5 *copy = (const void *)record;
  const CUpti_ActivityAPI *api = (const void *)record;
  const char *name = "";
  switch (record->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
      PRINT("kernel",
            "\"name\":\"%s\",\"id\":%u,\"start\":%lu,\"end\":%lu,\"stream\":%u,\"graph\":%u,"
            "\"node\":%lu,\"shape\":[%d,%d,%d]",
            kernel->name, kernel->correlationId, kernel->start, kernel->end, kernel->streamId,
            kernel->graphId, kernel->graphNodeId, kernel->gridX, kernel->blockX,
            kernel->dynamicSharedMemory);
      break;
    case CUPTI_ACTIVITY_KIND_MEMCPY:
      PRINT("copy", "\"id\":%u,\"bytes\":%lu,\"kind\":%d", copy->correlationId, copy->bytes,
            copy->copyKind);
      break;
    case CUPTI_ACTIVITY_KIND_RUNTIME:
    case CUPTI_ACTIVITY_KIND_DRIVER:
      cuptiGetCallbackName(record->kind == CUPTI_ACTIVITY_KIND_DRIVER ? CUPTI_CB_DOMAIN_DRIVER_API
                                                                      : CUPTI_CB_DOMAIN_RUNTIME_API,
                           api->cbid, &name);
      PRINT("api", "\"name\":\"%s\",\"id\":%u,\"start\":%lu,\"end\":%lu,\"main_thread\":%d", name,
            api->correlationId, api->start, api->end, api->threadId == api->processId);
      break;
    case CUPTI_ACTIVITY_KIND_DEVICE:
      PRINT("device", "\"name\":\"%s\"", ((const CUpti_ActivityDevice4 *)record)->name);
      break;
    default: PRINT("other", "\"kind\":%d", record->kind);
  }
}

static void on_request(uint8_t **buffer, size_t *bytes, size_t *most_records) {
  *buffer = buffer_bytes ? malloc(buffer_bytes) : NULL;
  *bytes = buffer_bytes;
  *most_records = 0;
}

static void on_complete(CUcontext context, uint32_t id, uint8_t *buffer, size_t size, size_t used) {
  if (flush_in_callback) cuptiActivityFlushAll(0);
  CUpti_Activity *record = NULL;
  CUptiResult status;
  while (!(status = next_record(buffer, used, &record))) print_record(record);
  PRINT("buffer", "\"bytes\":%zu,\"status\":%d,\"worker\":%d", used, status, gettid() != getpid());
  free(buffer);
}

static void on_rival_complete(CUcontext context, uint32_t id, uint8_t *buffer, size_t size,
                              size_t used) {
  PRINT("rival_buffer", "\"bytes\":%zu", used);
}

static void on_api(void *user, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void *data) {
  const CUpti_CallbackData *call = data;
  PRINT("callback", "\"name\":\"%s\",\"site\":%d,\"id\":%u", call->functionName, call->callbackSite,
        call->correlationId);
  if (call->callbackSite == finalize_site) {
    finalize_site = -1;
    cuptiFinalize();
  }
}

static int launch(long times) {
  int error = 0;
  while (times--)
    error |= cudaLaunchKernel(&stub, (dim3){3, 1, 1}, (dim3){64, 1, 1}, 0, 16, stream);
  return error;
}

static void *keep_launching(void *unused) {
  while (!launch(1)) usleep(1000);
  return NULL;
}

static int transfer(void) {
  char host[100] = {0};
  void *device;
  return cudaMalloc(&device, sizeof host) ?: cudaMemsetAsync(device, 1, sizeof host, stream)
      ?: cudaMemcpyAsync(device, host, sizeof host, cudaMemcpyHostToDevice, stream);
}

static int capture(long kernels) {
  cudaGraph_t captured;
  return cudaStreamCreate(&stream) ?: cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)
      ?: launch(kernels) ?: transfer() ?: cudaStreamEndCapture(stream, &captured)
      ?: cudaGraphInstantiate(&graph, captured, 0);
}

// Moves to a new stream that waits for the present one.
static int switch_stream(void) {
  cudaEvent_t event;
  return cudaEventCreate(&event) ?: cudaEventRecord(event, stream) ?: cudaStreamCreate(&stream)
      ?: cudaStreamWaitEvent(stream, event, 0);
}

// Returns the wait status of a forked child that exits at once, or flushes first.
static int fork_child(int flush) {
  int status;
  if (!fork()) exit(flush ? cuptiActivityFlushAll(0) : 0);
  wait(&status);
  return status;
}

static long realtime(void) {
  struct timespec time;
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1000000000 + time.tv_nsec;
}

// A descriptor's path has no NVIDIA file name, so the simulator's loader leaves it alone.
static int walk_with(const char *path) {
  char alias[64];
  snprintf(alias, sizeof alias, "/proc/self/fd/%d", fileno(fopen(path, "r")));
  next_record = dlsym(dlopen(alias, RTLD_NOW | RTLD_DEEPBIND), "cuptiActivityGetNextRecord");
  return next_record && next_record != cuptiActivityGetNextRecord;
}

static long run(const char *step, const char *text) {
  const long number = atol(text);
  int device;
  uint32_t version;
  size_t dropped;
  pthread_t thread;
#define STEP(name, action) \
  if (!strcmp(step, name)) return (action)
  STEP("init", cudaGetDevice(&device));
  STEP("launch", launch(number));
  STEP("launch_on_thread", pthread_create(&thread, NULL, keep_launching, NULL));
  STEP("transfer", transfer());
  STEP("capture", capture(number));
  STEP("replay", cudaGraphLaunch(graph, stream));
  STEP("switch_stream", switch_stream());
  STEP("sync", cudaDeviceSynchronize());
  STEP("register", cuptiActivityRegisterCallbacks(on_request, on_complete));
  STEP("register_rival", cuptiActivityRegisterCallbacks(on_request, on_rival_complete));
  STEP("buffer_bytes", buffer_bytes = number);
  STEP("enable", cuptiActivityEnable(number));
  STEP("disable", cuptiActivityDisable(number));
  STEP("dump", cuptiActivityEnableAndDump(number));
  STEP("enable_call", cuptiActivityEnableRuntimeApi(number, 1));
  STEP("disable_call", cuptiActivityEnableRuntimeApi(number, 0));
  STEP("push_external", cuptiActivityPushExternalCorrelationId(1, number));
  STEP("system_tid", cuptiSetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM));
  STEP("flush", cuptiActivityFlushAll(number));
  STEP("flush_in_callback", flush_in_callback = 1);
  STEP("dropped", (cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped), dropped));
  STEP("version", (cuptiGetVersion(&version), version));
  STEP("subscribe",
       cuptiSubscribe(&subscriber, on_api, NULL) ?: cuptiEnableAllDomains(1, subscriber));
  STEP("unsubscribe", cuptiUnsubscribe(subscriber));
  STEP("finalize", cuptiFinalize());
  STEP("finalize_at", finalize_site = number);
  STEP("walk_with", walk_with(text));
  STEP("fork", fork_child(number));
  STEP("time", realtime());
  STEP("count", simgpu_count(text));
  if (strcmp(step, "await_buffers")) exit(2);
  while (simgpu_count("buffers_completed") < number) usleep(1000);
  return 0;
}

// Lets the same file, built as a library, be the tool of CUDA_INJECTION64_PATH.
int InitializeInjection(void) {
  cuptiActivityRegisterCallbacks(on_request, on_complete);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_DEVICE);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_RUNTIME);
  return 1;
}

int main(int count, char **steps) {
  setlinebuf(stdout);
  __cudaRegisterFunction(NULL, &stub, NULL, "_Z6kernelv", -1, NULL, NULL, NULL, NULL, NULL);
  for (int i = 1; i < count; i++) {
    char *text = steps[i];
    const char *step = strsep(&text, "=");
    const long result = run(step, text ?: "0");
    PRINT("step", "\"name\":\"%s\",\"result\":%ld", step, result);
  }
  return 0;
}
