// Threads that wait for each other, or merely in great numbers.
//
// usage: queue lock          `janitor` holds a lock for 30 ms at a time, and six `worker`s for 5 us
//        queue many THREADS  each thread waits from its start until all have started
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t barrier;

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

KEPT static void hold(long long ns) {
    pthread_mutex_lock(&lock);
    for (long long end = now() + ns; now() < end;) {}
    pthread_mutex_unlock(&lock);
    __asm__ volatile("");
}

static void *work(void *unused) {
    pthread_setname_np(pthread_self(), "worker");
    for (;;) hold(5000), usleep(1000);
    return unused;
}

static void *await_all(void *unused) {
    pthread_barrier_wait(&barrier);
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread;
    if (argc == 3) {
        pthread_attr_t small;
        pthread_attr_init(&small);
        pthread_attr_setstacksize(&small, PTHREAD_STACK_MIN);
        pthread_barrier_init(&barrier, NULL, atoi(argv[2]) + 1);
        for (int left = atoi(argv[2]); left > 0; left--)
            if (pthread_create(&thread, &small, await_all, NULL)) return 1;
        usleep(600000);
        await_all(NULL);
        pthread_exit(NULL);
    }
    for (int worker = 0; worker < 6; worker++) pthread_create(&thread, NULL, work, NULL);
    pthread_setname_np(pthread_self(), "janitor");
    for (int turn = 0; turn < 15; turn++) hold(30000000), usleep(40000);
}
