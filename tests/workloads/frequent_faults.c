// Takes page faults 15 frames deep, cycling through 250 pages. They are read faults, which map the
// shared zero page and so are as cheap as possible. A tenth of them lie below 0x200000019000.
//
// usage: frequent_faults FAULTS
#include <stdlib.h>
#include <sys/mman.h>

// DEPTH frames, plus main and its caller in libc, make 15.
enum { DEPTH = 13, PAGE = 4096, PAGES = 250 };

__attribute__((noipa)) int descend(int left, volatile char *page) {
    return left > 1 ? descend(left - 1, page) + 1 : *page;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    char *pages = mmap((void *)0x200000000000, PAGES * PAGE, PROT_READ, flags, -1, 0);
    if (pages == MAP_FAILED) return 1;
    for (long fault = 0, faults = atol(argv[1]); fault < faults; fault++) {
        if (fault % PAGES == 0) madvise(pages, PAGES * PAGE, MADV_DONTNEED);
        descend(DEPTH, pages + fault % PAGES * PAGE);
    }
}
