// A library for many_binaries.
int touch(volatile char *page) { return *page; }
