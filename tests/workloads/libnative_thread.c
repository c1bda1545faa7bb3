// Runs a thread that takes turns: it works by itself, and then calls back into its host.
#include <pthread.h>
#include <time.h>

enum { TURNS = 3, WORK_NS = 50000000 };

static long used_ns(void) {
    struct timespec used;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return used.tv_sec * 1000000000 + used.tv_nsec;
}

__attribute__((noipa)) void work(void) {
    for (long end = used_ns() + WORK_NS; used_ns() < end;) {}
}

static void *take_turns(void *callback) {
    for (int turn = 0; turn < TURNS; turn++) {
        work();
        ((void (*)(void))callback)();
    }
    return NULL;
}

void run(void *callback) {
    pthread_t thread;
    pthread_create(&thread, NULL, take_turns, callback);
    pthread_join(thread, NULL);
}
