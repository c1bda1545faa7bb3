// The handler of `late_calls`, which its plug-in has too.
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

enum kind { OUTSIDE, FAST, SLOW };
enum { PAGE = 4096, PAGES = 5, SLOW_US = 120000 };

// Takes page faults at addresses that tell the run and the kind.
KEPT static void touch(long run, enum kind kind, long pages) {
    char *start = (char *)0x200000000000 + (run << 32) + ((long)kind << 28);
    if (mmap(start, pages * PAGE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != start) abort();
    madvise(start, pages * PAGE, MADV_NOHUGEPAGE);
    for (long page = 0; page < pages; page++) ((volatile char *)start)[page * PAGE] = 1;
}

KEPT static void mark_fast(void) { __asm__ volatile("nop"); }
KEPT static void mark_slow(void) { __asm__ volatile("nop; nop"); }

KEPT static void slow_nap(void) {
    usleep(SLOW_US);
    __asm__ volatile("");
}

// Takes PAGES faults at its start, and as many at its end.
KEPT void handle(long run, enum kind kind, void (*extra)(long run)) {
    touch(run, kind, PAGES);
    if (extra) extra(run);
    if (kind == SLOW) {
        mark_slow();
        slow_nap();
    } else {
        mark_fast();
    }
    touch(run, kind, PAGES);
    __asm__ volatile("");
}
