// A libtorch that has at::removeCallback and nothing else.
void _ZN2at14removeCallbackEm(unsigned long handle) {}
