// Takes page faults in two functions, at addresses that identify the run and the function. Tests
// swap the functions' names in the binary, to make builds that are easily mistaken for each other.
//
// usage: two_sides RUN FIRST_PAGES SECOND_PAGES [STEP...]
//
// Page N of function F is at 0x200000000000 + (RUN << 32) + (F << 31) + N pages. The steps come
// first, in order:
//   vanish  deletes the program's own file
//   storm   maps code until the side-band ring is full
//   names   takes a fault under each of 6,000 thread names, and then renames the thread to `late`
//   stay    sleeps for a third of a second before exiting
//   warm    takes a fault in each function, outside that range
//   deep=N  calls the two functions N frames deeper
//   rest    sleeps, so that a profiler catches up
#include "scenes.h"

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

TOUCHER(side_a, 1)
TOUCHER(side_b, 2)

static void touch(toucher *side, long address, long pages) {
    long bytes = (pages + 1) * getpagesize();
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED_NOREPLACE : 0);
    char *start = mmap((char *)address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) err(1, "mmap");
    madvise(start, bytes, MADV_NOHUGEPAGE);
    side(start, pages);
}

static void change_names(void) {
    char name[16];
    for (int number = 0; number < 6000; number++) {
        snprintf(name, sizeof name, "job-%d", number);
        prctl(PR_SET_NAME, name);
        touch(side_a, 0, 1);
        if (number % 100 == 0) usleep(2000);
    }
    prctl(PR_SET_NAME, "late");
}

SEPARATE void descend(long depth, toucher *side, long address, long pages) {
    if (depth > 0) descend(depth - 1, side, address, pages);
    else touch(side, address, pages);
    __asm__ volatile("");
}

int main(int argc, char **argv) {
    if (argc < 4) errx(2, "bad arguments");
    long depth = 0, stay_us = 0;
    for (char **step = argv + 4; *step; step++) {
        if (strcmp(*step, "vanish") == 0) unlink(argv[0]);
        else if (strcmp(*step, "rest") == 0) usleep(40000);
        else if (strcmp(*step, "warm") == 0) touch(side_a, 0, 1), touch(side_b, 0, 1);
        else if (strncmp(*step, "deep=", 5) == 0) depth = atol(*step + 5);
        else if (strcmp(*step, "storm") == 0)
            for (int turn = 0; turn < 5000; turn++)
                munmap(mmap(NULL, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
        else if (strcmp(*step, "stay") == 0) stay_us = 330000;
        else if (strcmp(*step, "names") == 0) change_names();
        else errx(2, "unknown step %s", *step);
    }
    long base = 0x200000000000 + (atol(argv[1]) << 32);
    descend(depth, side_a, base, atol(argv[2]));
    descend(depth, side_b, base + (1L << 31), atol(argv[3]));
    if (stay_us) usleep(stay_us);
}
