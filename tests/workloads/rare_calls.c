// Takes page faults 15 frames deep, without frame pointers. One in ten is under `wanted`. As in
// frequent_faults.c, they are read faults, which are as cheap as possible.
//
// usage: rare_calls FAULTS PAUSE_US (a sleep after every 250 faults, so that a profiler keeps up)
#pragma GCC optimize("omit-frame-pointer", "no-optimize-sibling-calls")
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define FRAME __attribute__((noipa))
enum { DEPTH = 10, PAGE = 4096, PAGES = 250 };

FRAME int descend(int left, volatile char *page) {
    volatile long locals[16];
    locals[left] = left;
    return (left > 1 ? descend(left - 1, page) : *page) + locals[left];
}

FRAME int wanted(char *page) { return descend(DEPTH, page) + 1; }
FRAME int other(char *page) { return descend(DEPTH, page) + 2; }

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    char *pages = mmap(NULL, PAGES * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return 1;
    for (long fault = 0, faults = atol(argv[1]); fault < faults; fault++) {
        if (fault % PAGES == 0) {
            madvise(pages, PAGES * PAGE, MADV_DONTNEED);
            if (atol(argv[2])) usleep(atol(argv[2]));
        }
        (fault % 10 ? other : wanted)(pages + fault % PAGES * PAGE);
    }
}
