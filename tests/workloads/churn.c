// Runs CHAINS chains of threads, in which each thread starts its successor and exits after 3 ms,
// and IDLE threads that only wait. After a line of input, the last thread of chain N touches 100
// pages in the WANTED range of worker N of faults.c. Input and output are as for `faults -g`.
//
// usage: churn CHAINS IDLE sleep|spin
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PAGES = 100 };
static volatile int is_released;
static int spins;
static sem_t finished;
static pthread_attr_t attributes;

__attribute__((noinline)) void touch_wanted(volatile char *page) { *page = 1; }

static void start(void *(*run)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, &attributes, run, argument)) errx(1, "no thread");
}

static long now_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void *live(void *chain) {
    for (long end = now_us() + 3000; now_us() < end;)
        if (!spins) usleep(3000);
    if (!is_released) {
        start(live, chain);
        return NULL;
    }
    long page = sysconf(_SC_PAGESIZE), flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    char *place = (char *)0x200000000000 + ((long)chain << 34);
    if (mmap(place, PAGES * page, PROT_WRITE, flags, -1, 0) != place) err(1, "mmap");
    for (int index = 0; index < PAGES; index++) touch_wanted(place + index * page);
    sem_post(&finished);
    return NULL;
}

static void *idle(void *unused) {
    for (;;) pause();
}

int main(int argc, char **argv) {
    if (argc != 4) errx(2, "bad arguments");
    long chains = atol(argv[1]);
    spins = !strcmp(argv[3], "spin");
    sem_init(&finished, 0, 0);
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, 1 << 17);
    for (long left = atol(argv[2]); left > 0; left--) start(idle, NULL);
    for (long chain = 0; chain < chains; chain++) start(live, (void *)chain);
    setlinebuf(stdout);
    printf("%d\n", getpid());
    if (getchar() == EOF) return 0;
    is_released = 1;
    while (chains-- > 0) sem_wait(&finished);
    puts("done");
    while (getchar() != EOF) {}
}
