// A small library with a function of each kind that is probed. Fuzzing starts from it.
#define BAIT(name, symbol)                         \
  int name(int *a, int (*call)()) __asm__(symbol); \
  int name(int *a, int (*call)()) { return *a ? call(a, "aten::mm") + a[1] : outside(a) - 1; }

int outside(int *);

BAIT(launch, "cuLaunchKernel")
BAIT(reduce, "ncclAllReduce")
BAIT(catch, "__cxa_begin_catch")
BAIT(push, "nvtxRangePushA")
BAIT(collect, "gc_collect_main")
BAIT(operator, "_ZN2at4_ops2mm4callERKNS_6TensorES4_")

int ncclCommCount(int *communicator, int *count) { return *count = communicator[3], 0; }
int ncclCommUserRank(int *communicator, int *rank) { return *rank = communicator[2], 0; }
