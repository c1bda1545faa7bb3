// Maps and unmaps executable memory, to flood the side-band ring.
//
// usage: remap TIMES
#include <stdlib.h>
#include <sys/mman.h>

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    for (long left = atol(argv[1]); left > 0; left--) {
        void *page = mmap(NULL, 1, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page == MAP_FAILED || munmap(page, 1)) return 1;
    }
}
