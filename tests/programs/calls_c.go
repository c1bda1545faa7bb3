// Takes 100 faults in C code that has no frame pointers, under a Go function.
package main

/*
#cgo CFLAGS: -O2 -fomit-frame-pointer
#include <sys/mman.h>

__attribute__((noipa)) void leaf(char *at) { *at = 1; }

__attribute__((noipa)) void in_c(void) {
	char *pages = mmap(0, 100 << 12, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	for (int page = 0; page < 100; page++) leaf(pages + (page << 12));
}
*/
import "C"

//go:noinline
func inGo() { C.in_c() }

func main() { inGo() }
