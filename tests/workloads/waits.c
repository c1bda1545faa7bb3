// Blocks in several ways, and measures its own off-CPU time.
//
// usage: waits known|locks|stuck|naps|count [ROUNDS]
//
// `known` runs a thread for each kind of wait, `locks` only the two that share a lock, and `naps`
// only the main thread. They print "FUNCTION NS" with each function's off-CPU time. Each new thread
// prints "born TID NS" (just before its creation), "first TID NS" and "last TID NS" (its first and
// last clock readings). `stuck` prints the id of a thread that never wakes, and exits at the end of
// input. `count` sleeps briefly many times, and prints its number of context switches.
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/perf_event.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define FRAMELESS __attribute__((noinline, noclone, optimize("omit-frame-pointer")))
#define FRAMED __attribute__((noinline, noclone))

enum { TURNS = 10 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static sem_t is_held, was_taken;
static volatile long sink;
static int shared_cpu;

static long long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

FRAMELESS static void nap(void) {
    for (int turn = 0; turn < TURNS; turn++) usleep(40000);
}

FRAMELESS static void doze(void) {
    for (int turn = 0; turn < 100; turn++) usleep(4000);
}

FRAMELESS static void release(void) {
    pthread_mutex_unlock(&lock);
    sink++;
}

FRAMELESS static void hold(void) {
    for (int turn = 0; turn < TURNS; turn++) {
        pthread_mutex_lock(&lock);
        sem_post(&is_held);
        usleep(40000);
        release();
        sem_wait(&was_taken);
    }
}

FRAMELESS static void take_lock(void) {
    pthread_mutex_lock(&lock);
    pthread_mutex_unlock(&lock);
    sink++;
}

FRAMELESS static void contend(void) {
    for (int turn = 0; turn < TURNS; turn++) {
        sem_wait(&is_held);
        take_lock();
        sem_post(&was_taken);
    }
}

// The task clock and a recorded wait disagree by a few microseconds on when a switch happens. Large
// blocks make the waits long enough for that not to matter, even on a fast disk.
FRAMELESS static void write_to_disk(void) {
    static char block[8 << 20];
    int file = open("waits.tmp", O_WRONLY | O_CREAT, 0600);
    unlink("waits.tmp");
    for (long long end = now() + 300000000; now() < end;)
        if (pwrite(file, block, sizeof block, 0) < 0 || fdatasync(file)) abort();
    close(file);
}

// vfork gives the parent an uninterruptible wait that does not depend on the file system.
FRAMELESS static void await_child(void) {
    pid_t child = vfork();
    if (child == 0) {
        usleep(300000);
        _exit(0);
    }
    waitpid(child, NULL, 0);
    sink++;
}

FRAMELESS static void compete(void) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(shared_cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
    for (long long end = now() + 500000000; now() < end;)
        for (int turn = 0; turn < 10000; turn++) sink++;
}

struct job {
    const char *name;
    void (*work)(void);
    long long born;
    pthread_t thread;
};

// Prints a job's off-CPU time. Uses the task clock, as the thread's CPU clock omits steal time.
FRAMED static void measure(struct job *job) {
    struct perf_event_attr attr = {.type = PERF_TYPE_SOFTWARE, .size = sizeof attr,
                                   .config = PERF_COUNT_SW_TASK_CLOCK, .exclude_kernel = 1};
    int clock = syscall(SYS_perf_event_open, &attr, 0, -1, -1, 0);
    long long ran[2], start = now();
    if (read(clock, &ran[0], 8) != 8) abort();
    job->work();
    if (read(clock, &ran[1], 8) != 8) abort();
    printf("%s %lld\n", job->name, now() - start - (ran[1] - ran[0]));
}

static void *run(void *argument) {
    struct job *job = argument;
    long long first = now();
    pthread_setname_np(pthread_self(), job->name);
    measure(job);
    long long end = now();
    int tid = gettid();
    printf("born %d %lld\nfirst %d %lld\nlast %d %lld\n", tid, job->born, tid, first, tid, end);
    return NULL;
}

FRAMED static void block(void) {
    while (syscall(SYS_ppoll, NULL, 0, NULL, NULL, 0)) {}
}

FRAMED static void never_wake(void) {
    printf("%d\n", gettid());
    fflush(stdout);
    block();
}

static void *get_stuck(void *unused) {
    never_wake();
    return unused;
}

#define JOB(function) {#function, function}

int main(int argc, char **argv) {
    struct job jobs[] = {JOB(hold), JOB(contend), JOB(nap), JOB(doze), JOB(write_to_disk),
                         JOB(await_child), JOB(compete), JOB(compete)};
    if (argc < 2) return 2;
    if (!strcmp(argv[1], "stuck")) {
        pthread_create(&jobs[0].thread, NULL, get_stuck, NULL);
        while (getchar() != EOF) {}
        return 0;
    } else if (!strcmp(argv[1], "count")) {
        struct rusage before, after;
        getrusage(RUSAGE_THREAD, &before);
        long long start = now();
        while (now() < start + 1000000000) usleep(1);
        getrusage(RUSAGE_THREAD, &after);
        printf("%ld\n", after.ru_nvcsw + after.ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw);
        return 0;
    } else if (!strcmp(argv[1], "naps")) {
        // Function pointers on the stack, some at a page's end, must not count as frames of `nap`.
        __attribute__((unused)) void (*volatile pointers[600])(void);
        for (int index = 0; index < 600; index++) pointers[index] = nap;
        for (int rounds = argc > 2 ? atoi(argv[2]) : 1; rounds > 0; rounds--) {
            measure(&jobs[2]);
            measure(&jobs[3]);
        }
        return 0;
    }
    int count = strcmp(argv[1], "locks") ? sizeof jobs / sizeof *jobs : 2;
    shared_cpu = sched_getcpu();
    sem_init(&is_held, 0, 0);
    sem_init(&was_taken, 0, 0);
    for (int index = 0; index < count; index++) {
        jobs[index].born = now();
        pthread_create(&jobs[index].thread, NULL, run, &jobs[index]);
    }
    for (int index = 0; index < count; index++) pthread_join(jobs[index].thread, NULL);
}
