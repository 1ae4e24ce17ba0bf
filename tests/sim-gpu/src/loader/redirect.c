// An rtld-audit(7) module that turns requests for NVIDIA's libraries into requests for the
// stand-ins. LD_LIBRARY_PATH cannot: torch names them by RPATH and by absolute path.
//
// Every process of a simulated job loads this, so it uses no libc (which would be mapped twice).
#define _GNU_SOURCE
#include <link.h>
#include <stddef.h>

// A null path hides the library.
static const struct {
  const char *name;
  const char *path;
} redirects[] = {
#include "redirects.inc"
};

static const char *file_name(const char *path) {
  const char *name = path;
  for (; *path; path++) {
    if (*path == '/') name = path + 1;
  }
  return name;
}

static int equal(const char *a, const char *b) {
  for (; *a && *a == *b; a++) b++;
  return *a == *b;
}

unsigned la_version(unsigned version) { return version < LAV_CURRENT ? version : LAV_CURRENT; }

char *la_objsearch(const char *name, uintptr_t *cookie, unsigned flag) {
  if (flag != LA_SER_ORIG) return (char *)name;
  for (size_t i = 0; i < sizeof redirects / sizeof *redirects; i++) {
    if (equal(file_name(name), redirects[i].name)) return (char *)redirects[i].path;
  }
  return (char *)name;
}
