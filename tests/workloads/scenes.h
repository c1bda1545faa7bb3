// Definitions that the scenes workload shares with its libraries.
#include <sys/mman.h>
#include <unistd.h>

#define SEPARATE __attribute__((noinline, noipa))

typedef void toucher(char *start, long pages);

// Defines a function that touches pages, and frees them in batches. As a non-leaf, it has a frame.
#define TOUCHER(name, value)                                                      \
    SEPARATE void name(char *start, long pages) {                                 \
        long size = getpagesize();                                                \
        for (long page = 1; page <= pages; page++) {                              \
            *(volatile char *)(start + (page - 1) * size) = value;                \
            if (page % 64 == 0) madvise(start + (page - 64) * size, 64 * size, MADV_DONTNEED); \
        }                                                                         \
    }
