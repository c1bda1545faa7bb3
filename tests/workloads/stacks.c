// Walks a fixed, seeded set of call paths through 256 functions, and takes a page fault at the end
// of each walk. Recorded with `-e page-faults -c 1 -g`, every walk is one stack of 15 frames.
//
// usage: stacks WALKS [PATHS]
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

// STEPS frames, plus main and its caller in libc, make 15.
enum { STEPS = 13, PAGE = 4096, PAGES = 256 };

typedef void step(uint64_t path, int left, volatile char *page);
static step *const steps[256];

// Each step has four successors, so call paths share prefixes, as they do in real programs.
#define STEP(n)                                                                              \
    __attribute__((noipa)) static void step_##n(uint64_t path, int left, volatile char *page) { \
        if (left > 1) steps[(0x##n * 5 + path % 4 * 61 + 1) % 256](path / 4, left - 1, page); \
        *page = 1;                                                                           \
    }
#define ADDRESS(n) step_##n,
#define ROW(X, h) X(h##0) X(h##1) X(h##2) X(h##3) X(h##4) X(h##5) X(h##6) X(h##7) \
                  X(h##8) X(h##9) X(h##a) X(h##b) X(h##c) X(h##d) X(h##e) X(h##f)
#define ALL(X) ROW(X, 0) ROW(X, 1) ROW(X, 2) ROW(X, 3) ROW(X, 4) ROW(X, 5) ROW(X, 6) ROW(X, 7) \
               ROW(X, 8) ROW(X, 9) ROW(X, a) ROW(X, b) ROW(X, c) ROW(X, d) ROW(X, e) ROW(X, f)

ALL(STEP)
static step *const steps[256] = {ALL(ADDRESS)};

static uint64_t mix(uint64_t value) {
    value = (value + 1) * 0x9e3779b97f4a7c15;
    value = (value ^ value >> 32) * 0xd6e8feb86659fd93;
    return value ^ value >> 32;
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    long walks = atol(argv[1]), paths = argc > 2 ? atol(argv[2]) : 1024;
    char *pages = mmap(0, PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return 1;
    for (long walk = 0; walk < walks; walk++) {
        if (walk % PAGES == 0) madvise(pages, PAGES * PAGE, MADV_DONTNEED);
        steps[0](mix(mix(walk) % paths), STEPS, pages + walk % PAGES * PAGE);
    }
}
