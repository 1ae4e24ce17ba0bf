// Preloaded, this passes for the interpreter of a release that does not exist.
char _PyRuntime[4096];
const unsigned long Py_Version = 0x036300f0;
