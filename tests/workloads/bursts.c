// Takes page faults on demand, in the WANTED address range of faults.c.
//
// usage: bursts PAGES
//
// For each line of input it touches the next PAGES pages and prints "done".
#define _GNU_SOURCE
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define WANTED_BASE 0x200000000000

__attribute__((noinline)) void touch_wanted(volatile char *page) { *page = 1; }

int main(int argc, char **argv) {
    if (argc != 2) errx(2, "bad arguments");
    long page_size = sysconf(_SC_PAGESIZE), bytes = atol(argv[1]) * page_size;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    dprintf(1, "%d\n", getpid());
    for (char *start = (char *)WANTED_BASE; getchar() != EOF; start += bytes) {
        if (mmap(start, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) != start) err(1, "mmap");
        madvise(start, bytes, MADV_NOHUGEPAGE);
        for (long offset = 0; offset < bytes; offset += page_size) touch_wanted(start + offset);
        munmap(start, bytes);
        dprintf(1, "done\n");
    }
}
