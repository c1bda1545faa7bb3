// Optimised functions whose probes can move to instructions that the kernel emulates, and one whose
// return cannot.
//
// usage: guarded_calls time guarded|unguarded   prints the nanoseconds per call, in the median round
//        guarded_calls stall MS                 calls `unguarded` for that long, and prints for how
//                                               many milliseconds that was over ten times slower
//        guarded_calls deep MS                  the same, under 2,000 frames
//        guarded_calls shapes CALLS             calls each of the other functions that often
#pragma GCC optimize("O2", "omit-frame-pointer", "no-optimize-sibling-calls")
#include <alloca.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define PLAIN __attribute__((noipa))
#define GUARDED __attribute__((noipa, optimize("stack-protector-all")))
enum { ROUNDS = 101, CALLS = 200, PAGE = 4096, DEEP = 2000, FRAME_BYTES = 256 };

static volatile long sink;
static volatile char *page;

PLAIN long work(long number) { return number + sink; }
GUARDED long guarded(long number) { return work(number) + number; }
PLAIN long unguarded(long number) { return work(number) + number; }

// Each of the next functions takes one page fault in an outermost call.
static inline __attribute__((always_inline)) void fault(void) { sink = *page; }
PLAIN void fault_in_callee(void) { fault(); }

// Its first emulated instruction comes after it has made a frame.
GUARDED void without_push(void) { fault_in_callee(); }
// Its faults are in straight code next to its entry and to its return.
GUARDED void straight(void) { fault(); }
PLAIN void after_branch(long number) {
    if (number & 1) work(number);
    fault();
}
GUARDED long recursive(long depth) {
    if (depth == 0) fault();
    return depth ? recursive(depth - 1) + work(depth) : 0;
}
// Its frame has a size that only its frame pointer knows.
GUARDED void growing(long bytes) {
    *(volatile char *)alloca(bytes) = 0;
    fault_in_callee();
}
GUARDED long with_table(long number) {
    switch (number % 6) {
        case 0: number = work(number); break;
        case 1: number = work(2) * 3; break;
        case 2: number = work(7) ^ 5; break;
        case 3: sink = 9; break;
        case 4: number = work(work(1)); break;
    }
    fault();
    return number;
}
// Its last branch mostly goes straight to the return, and otherwise to its fault.
PLAIN long last_branch(long number) {
    if (number % 3) fault_in_callee();
    long result = work(number % 3) - sink;
    if (__builtin_expect(result <= 0, 0)) fault_in_callee();
    return result;
}
// Its first branch is both its entry and, in half of the calls, its exit. Those take no fault.
PLAIN void first_branch(unsigned long number) {
    if (__builtin_expect(number > 0, 0)) fault_in_callee();
}
// It takes no fault, and is trivial all through.
GUARDED long trivial(long number) { return 3 * number; }

static void call_shapes(long calls) {
    page = mmap(NULL, PAGE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
#define FRESH(call) (madvise((char *)page, PAGE, MADV_DONTNEED), call)
    for (long it = 0; it < calls; it++) {
        FRESH(without_push());
        FRESH(straight());
        FRESH(after_branch(it));
        FRESH(recursive(it % 4));
        FRESH(growing(16 + it % 200));
        FRESH(with_table(it));
        FRESH(last_branch(it));
        FRESH(first_branch(it % 2));
        FRESH(trivial(it));
        fault();
    }
}

static double round_ns(long (*function)(long)) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long call = 0; call < CALLS; call++) sink = function(call);
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
}

static int compare(const void *first, const void *second) {
    return (*(double *)first > *(double *)second) - (*(double *)first < *(double *)second);
}

static double median_round_ns(long (*function)(long)) {
    double rounds[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) rounds[round] = round_ns(function);
    qsort(rounds, ROUNDS, sizeof *rounds, compare);
    return rounds[ROUNDS / 2];
}

static double stalled_ns(long milliseconds) {
    double usual = median_round_ns(unguarded), stalled = 0;
    for (double total = 0, round; total < milliseconds * 1e6; total += round)
        if ((round = round_ns(unguarded)) > 10 * usual) stalled += round;
    return stalled;
}

PLAIN double stalled_ns_under(long frames, long milliseconds) {
    volatile char frame[FRAME_BYTES] = {0};
    return (frames ? stalled_ns_under(frames - 1, milliseconds) : stalled_ns(milliseconds)) + *frame;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    if (!strcmp(argv[1], "shapes")) {
        call_shapes(atol(argv[2]));
    } else if (!strcmp(argv[1], "time")) {
        printf("%.1f\n", median_round_ns(strcmp(argv[2], "guarded") ? unguarded : guarded) / CALLS);
    } else {
        printf("%.1f\n", stalled_ns_under(strcmp(argv[1], "deep") ? 0 : DEEP, atol(argv[2])) / 1e6);
    }
}
