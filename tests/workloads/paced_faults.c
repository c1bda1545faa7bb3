// Takes a page fault about every 100 us, in the WANTED range of faults.c.
//
// It prints its pid, starts at the first line of input and stops at the second. It then prints the
// monotonic times before and after each page's fault, and "done". Even pages are touched in
// touch_even. The third and fourth of every four pages are touched under by_detour.
#define _GNU_SOURCE
#include <err.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline, noclone, no_icf))
#define WANTED_BASE 0x200000000000
enum { PAGE = 4096, MAX_PAGES = 1 << 17 };

static long times[MAX_PAGES][2];

APART void touch_even(volatile char *page) { *page = 1; }
APART void touch_odd(volatile char *page) { *page = 1; }

APART void touch(long number) {
    (number % 2 ? touch_odd : touch_even)((char *)WANTED_BASE + number * PAGE);
}

// Its large frame puts its stale return address below what a stack scan of a direct call covers.
APART void by_detour(long number) {
    volatile char room[1024] = {0};
    touch(number + room[0]);
}

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

int main(void) {
    char *start = (char *)WANTED_BASE, line;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE | MAP_NORESERVE;
    if (mmap(start, (long)MAX_PAGES * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) != start) err(1, "mmap");
    madvise(start, (long)MAX_PAGES * PAGE, MADV_NOHUGEPAGE);
    dprintf(1, "%d\n", getpid());
    if (read(0, &line, 1) != 1) return 1;
    struct pollfd input = {.fd = 0, .events = POLLIN};
    long pages = 0;
    for (; pages < MAX_PAGES && !ppoll(&input, 1, &(struct timespec){0, 50000}, NULL); pages++) {
        times[pages][0] = now();
        (pages % 4 < 2 ? touch : by_detour)(pages);
        times[pages][1] = now();
        madvise(start + pages * PAGE, PAGE, MADV_DONTNEED);
    }
    for (long page = 0; page < pages; page++) printf("%ld %ld\n", times[page][0], times[page][1]);
    printf("done\n");
    fflush(stdout);
    while (read(0, &line, 1) == 1) {}
}
