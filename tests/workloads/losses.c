// Runs code whose file can no longer be opened when the profiler looks for it. In each mode it
// prints a line, waits for a line, takes 100 page faults and exits.
//
// usage: losses moved            in `moved`, whose page was copied to anonymous memory
//        losses unlink LIBRARY   in `in_library`, from a library that is deleted once it is loaded
//        losses memfd LIBRARY    in `in_library`, from a copy of the library in a memfd
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

enum { PAGE = 4096, FAULTS = 100 };
typedef void Touch(volatile char *);

#define ON_ITS_OWN_PAGE __attribute__((noipa, no_reorder, aligned(PAGE), section("movable")))
ON_ITS_OWN_PAGE void moved(volatile char *page) { *page = 1; }
ON_ITS_OWN_PAGE void after_moved(void) {}

static Touch *move(void) {
    char copy[PAGE];
    memcpy(copy, moved, PAGE);
    mmap(moved, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    memcpy(moved, copy, PAGE);
    mprotect(moved, PAGE, PROT_READ | PROT_EXEC);
    return moved;
}

static Touch *load(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) errx(1, "%s", dlerror());
    return dlsym(library, "in_library");
}

int main(int argc, char **argv) {
    Touch *touch;
    if (argc == 2) {
        touch = move();
    } else if (!strcmp(argv[1], "unlink")) {
        touch = load(argv[2]);
        unlink(argv[2]);
    } else {
        int copy = memfd_create("library", 0);
        char path[32];
        sendfile(copy, open(argv[2], O_RDONLY), 0, 1 << 20);
        sprintf(path, "/proc/self/fd/%d", copy);
        touch = load(path);
    }
    char *pages = mmap(0, FAULTS * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    puts("");
    fflush(stdout);
    getchar();
    for (int page = 0; page < FAULTS; page++) touch(pages + page * PAGE);
}
