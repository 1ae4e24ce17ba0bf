// A replacement for malloc that spends its time holding a lock, and aborts if it is re-entered.
#include <stdlib.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t);

static _Thread_local volatile int inside __attribute__((tls_model("initial-exec")));

static void hold_lock(void) {
  if (inside) abort();
  inside = 1;
  for (volatile int i = 0; i < 100; i++) {}
  inside = 0;
}

void *malloc(size_t size) { return hold_lock(), __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return hold_lock(), __libc_calloc(count, size); }
