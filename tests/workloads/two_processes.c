// Two processes on one CPU pass a byte back and forth. Prints the nanoseconds per context switch in
// the median round. Each round has 1,000 switches.
//
// usage: two_processes ROUNDS COMMAND...
//
// COMMAND must run `two_processes answer`, which is the other process. So a profiler that is given
// as COMMAND records only that one.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SWITCHES = 1000, QUESTIONS = 100, ANSWERS = 101 };

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static int pin(int cpu) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(cpu, &cpus);
    return sched_setaffinity(0, sizeof cpus, &cpus);
}

static int answer(void) {
    int cpu = sched_getcpu();
    if (pin(cpu) || write(ANSWERS, &cpu, sizeof cpu) != sizeof cpu) return 1;
    for (char byte; read(QUESTIONS, &byte, 1) == 1 && write(ANSWERS, &byte, 1) == 1;) {}
    return 0;
}

static int compare(const void *first, const void *second) {
    return (*(double *)first > *(double *)second) - (*(double *)first < *(double *)second);
}

int main(int argc, char **argv) {
    if (argc == 2) return answer();
    int there[2], back[2], cpu, status;
    if (argc < 3 || pipe2(there, O_CLOEXEC) || pipe2(back, O_CLOEXEC)) return 2;
    if (!fork()) {
        dup2(there[0], QUESTIONS);
        dup2(back[1], ANSWERS);
        execvp(argv[2], argv + 2);
        return 127;
    }
    close(back[1]);
    if (read(back[0], &cpu, sizeof cpu) != sizeof cpu || pin(cpu)) return 1;
    int rounds = atoi(argv[1]);
    double *times = calloc(rounds, sizeof *times);
    for (int round = 0; round < rounds; round++) {
        double start = now_ns();
        char byte = 0;
        for (int turn = 0; turn < SWITCHES / 2; turn++)
            if (write(there[1], &byte, 1) != 1 || read(back[0], &byte, 1) != 1) return 1;
        times[round] = now_ns() - start;
    }
    close(there[1]);
    qsort(times, rounds, sizeof *times, compare);
    printf("%.1f\n", times[rounds / 2] / SWITCHES);
    return wait(&status) < 0 || status != 0;
}
