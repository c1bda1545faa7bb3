// Takes a page fault in an anonymous executable mapping at 0x200000000000, as JIT code would.
#define _GNU_SOURCE
#include <err.h>
#include <string.h>
#include <sys/mman.h>

// Machine code that stores a byte through its first argument, and returns.
#ifdef __x86_64__
static const unsigned char STORE[] = {0x88, 0x07, 0xc3};
#else
static const unsigned STORE[] = {0x39000000, 0xd65f03c0};
#endif

int main(void) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    char *code = mmap((void *)0x200000000000, 1 << 17, PROT_READ | PROT_WRITE | PROT_EXEC, flags, -1, 0);
    if (code == MAP_FAILED) err(1, "mmap");
    memcpy(code, STORE, sizeof STORE);
    __builtin___clear_cache(code, code + sizeof STORE);
    ((void (*)(char *))code)(code + (1 << 16));
}
