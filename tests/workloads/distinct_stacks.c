// Takes each page fault under a different stack of 40 calls: 10 that all stacks share, and 30 that
// each go to one of two functions.
//
// usage: distinct_stacks FAULTS
#include <stdlib.h>
#include <sys/mman.h>

#define FRAME __attribute__((noipa))
enum { SHARED = 10, CHOICES = 30, PAGE = 4096, PAGES = 256 };

int left(char *page, unsigned long path, int depth), right(char *page, unsigned long path, int depth);
#define STEP (depth ? (path & 1 ? left : right)(page, path >> 1, depth - 1) : *(volatile char *)page)
FRAME int left(char *page, unsigned long path, int depth) { return STEP + 1; }
FRAME int right(char *page, unsigned long path, int depth) { return STEP + 2; }

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    char *pages = mmap(NULL, PAGES * PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return 1;
    for (long fault = 0, faults = atol(argv[1]); fault < faults; fault++) {
        if (fault % PAGES == 0) madvise(pages, PAGES * PAGE, MADV_DONTNEED);
        // Multiplying by an odd number permutes the low bits, so each fault gets its own path.
        left(pages + fault % PAGES * PAGE, fault * 2654435761ul << SHARED, SHARED + CHOICES);
    }
}
