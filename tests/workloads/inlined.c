// Takes 200 page faults in an inlined function. Tests depend on the line number of the store.
#include <sys/mman.h>

enum { PAGES = 200, PAGE = 4096 };

static inline __attribute__((always_inline)) void poke(volatile char *page) {
    *page = 1;
}

int main(void) {
    char *pages = mmap(0, PAGES * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return 1;
    for (int page = 0; page < PAGES; page++) poke(pages + page * PAGE);
}
