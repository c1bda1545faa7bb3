// Reads the clock in a loop for a second, 15 frames deep. Prints the median, in nanoseconds, of the
// gaps between readings that are long enough to be interrupts.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { DEPTH = 11, SHORTEST_NS = 500, MOST = 1 << 16 };
static long pauses[MOST];

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

__attribute__((noipa)) int watch(int depth) {
    if (depth > 1) return watch(depth - 1) + 0 * *(volatile long *)pauses;
    int count = 0;
    for (long last = now(), end = last + 1000000000, next; last < end && count < MOST; last = next)
        if ((next = now()) - last >= SHORTEST_NS) pauses[count++] = next - last;
    return count;
}

static int compare(const void *a, const void *b) { return *(long *)a - *(long *)b; }

int main(void) {
    int count = watch(DEPTH);
    qsort(pauses, count, sizeof *pauses, compare);
    printf("%ld\n", pauses[count / 2]);
}
