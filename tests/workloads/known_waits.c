// Six functions sleep for 10 us to 1 s at a time, each in a thread of its own, for two seconds. Each
// prints its name.
#include <pthread.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <time.h>

enum { FUNCTIONS = 6, SECOND = 1000000000 };

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static inline __attribute__((always_inline)) void *sleep_for(long ns, const char *name) {
    struct timespec length = {ns / SECOND, ns % SECOND};
    for (long end = now() + 2L * SECOND; now() < end;) nanosleep(&length, NULL);
    puts(name);
    return NULL;
}

#define SLEEPER(name, ns) \
    __attribute__((noipa)) void *name(void *unused) { return sleep_for(ns, #name); }

SLEEPER(sleep_10us, 10000)
SLEEPER(sleep_100us, 100000)
SLEEPER(sleep_1ms, 1000000)
SLEEPER(sleep_10ms, 10000000)
SLEEPER(sleep_100ms, 100000000)
SLEEPER(sleep_1s, SECOND)

int main(void) {
    void *(*functions[])(void *) = {sleep_10us, sleep_100us, sleep_1ms, sleep_10ms, sleep_100ms, sleep_1s};
    pthread_t threads[FUNCTIONS];
    prctl(PR_SET_TIMERSLACK, 1);
    for (int it = 0; it < FUNCTIONS; it++) pthread_create(&threads[it], NULL, functions[it], NULL);
    for (int it = 0; it < FUNCTIONS; it++) pthread_join(threads[it], NULL);
}
