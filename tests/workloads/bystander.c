// Prints the nanoseconds per mmap and munmap, or per page fault, in the fastest of many rounds.
//
// usage: bystander mmap|faults
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { PAGE = 4096, TURNS = 200, ROUNDS = 1000 };

// For labels to read.
long request = 7;
const char *query = "SELECT abalance FROM pgbench_accounts WHERE aid = 48213;";

static char *map(int pages) {
    return mmap(NULL, pages * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int argc, char **argv) {
    int maps = argc > 1 && !strcmp(argv[1], "mmap");
    volatile char *pages = map(TURNS);
    double best = 1e18;
    for (int round = 0; round < ROUNDS; round++) {
        double start = now_ns();
        for (int turn = 0; turn < TURNS; turn++)
            if (maps) munmap(map(1), PAGE); else (void)pages[turn * PAGE];
        double time = now_ns() - start;
        if (time < best) best = time;
        madvise((char *)pages, TURNS * PAGE, MADV_DONTNEED);
    }
    printf("%.1f\n", best / TURNS);
}
