// Starts threads one after another, each of which exits after MICROSECONDS of CPU time, or at once.
//
// usage: short_threads COUNT [MICROSECONDS]
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

static long lifetime_ns;

static void *request(void *nothing) {
    for (struct timespec used = {0}; used.tv_nsec < lifetime_ns;) {
        for (volatile int turn = 0; turn < 10000; turn++) {}
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    }
    return nothing;
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    lifetime_ns = argc > 2 ? 1000 * atol(argv[2]) : 0;
    for (long left = atol(argv[1]); left > 0; left--) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, request, NULL) || pthread_join(thread, NULL)) return 1;
    }
}
