// Two threads on one CPU pass a byte back and forth. Prints the nanoseconds per context switch in
// the fastest round. Each round has 1,000 switches.
//
// usage: ping_pong ROUNDS
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { SWITCHES = 1000 };

static int there[2], back[2];

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static void *answer(void *unused) {
    for (char byte; read(there[0], &byte, 1) == 1 && write(back[1], &byte, 1) == 1;) {}
    return unused;
}

int main(int argc, char **argv) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    pthread_t other;
    if (argc != 2 || sched_setaffinity(0, sizeof cpus, &cpus) || pipe(there) || pipe(back)) return 2;
    pthread_create(&other, NULL, answer, NULL);
    double best = 1e18;
    for (int round = atoi(argv[1]); round > 0; round--) {
        double start = now_ns();
        char byte = 0;
        for (int turn = 0; turn < SWITCHES / 2; turn++)
            if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1) return 1;
        double time = now_ns() - start;
        if (time < best) best = time;
    }
    printf("%.1f\n", best / SWITCHES);
}
