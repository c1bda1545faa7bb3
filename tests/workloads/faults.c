// Takes an exact number of page faults in each of two address ranges.
//
// usage: faults [-t THREADS] [-c CHILDREN] [-g] [-e] WANTED OTHER
//
// The main thread, each further thread and each child process touch WANTED pages of the first
// range and OTHER pages of the second. Workers are spread over the allowed CPUs.
//   -g  Gate: print the thread ids, wait for a line, work, print "done", wait for the end of input.
//   -e  Print the milliseconds that the work took.
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define WANTED_BASE 0x200000000000
#define OTHER_BASE 0x300000000000
#define BYTES_PER_WORKER (1L << 34)
// Pages are freed in batches, so that the process stays small.
#define BATCH 64
#define MAX_THREADS 1000

static long wanted, other, page_size;
static pid_t thread_ids[MAX_THREADS];
static pthread_barrier_t all_started, released;

// The different values keep the compiler from merging the two functions.
__attribute__((noinline)) void touch_wanted(volatile char *page) { *page = 1; }
__attribute__((noinline)) void touch_other(volatile char *page) { *page = 2; }

__attribute__((noinline)) void sweep(long address, long pages, void (*touch)(volatile char *)) {
    if (pages == 0) return;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    char *start = mmap((void *)address, pages * page_size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) err(1, "mmap");
    madvise(start, pages * page_size, MADV_NOHUGEPAGE);
    for (long page = 1; page <= pages; page++) {
        touch(start + (page - 1) * page_size);
        if (page % BATCH == 0)
            madvise(start + (page - BATCH) * page_size, BATCH * page_size, MADV_DONTNEED);
    }
}

static void pin(long worker) {
    cpu_set_t allowed, chosen;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) err(1, "sched_getaffinity");
    long skip = worker % CPU_COUNT(&allowed);
    CPU_ZERO(&chosen);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && skip-- == 0) CPU_SET(cpu, &chosen);
    if (sched_setaffinity(0, sizeof chosen, &chosen)) err(1, "sched_setaffinity");
}

__attribute__((noinline)) void work(long worker) {
    pin(worker);
    sweep(WANTED_BASE + worker * BYTES_PER_WORKER, wanted, touch_wanted);
    sweep(OTHER_BASE + worker * BYTES_PER_WORKER, other, touch_other);
}

static void *run_thread(void *worker) {
    thread_ids[(long)worker] = gettid();
    pthread_barrier_wait(&all_started);
    pthread_barrier_wait(&released);
    work((long)worker);
    return NULL;
}

static double now_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

// Reads unbuffered, so that the rest of stdin is left for other processes that share it.
static void read_until(int end) {
    char byte;
    while (read(0, &byte, 1) == 1 && byte != end) {}
}

int main(int argc, char **argv) {
    long threads = 0, children = 0;
    int gated = 0, timed = 0;
    for (int option; (option = getopt(argc, argv, "t:c:ge")) != -1;) {
        if (option == 't') threads = atol(optarg);
        if (option == 'c') children = atol(optarg);
        gated |= option == 'g';
        timed |= option == 'e';
    }
    if (argc - optind != 2 || threads >= MAX_THREADS) errx(2, "bad arguments");
    wanted = atol(argv[optind]);
    other = atol(argv[optind + 1]);
    page_size = sysconf(_SC_PAGESIZE);

    static pthread_t handles[MAX_THREADS];
    pthread_barrier_init(&all_started, NULL, threads + 1);
    pthread_barrier_init(&released, NULL, threads + 1);
    thread_ids[0] = getpid();
    for (long worker = 1; worker <= threads; worker++)
        if (pthread_create(&handles[worker], NULL, run_thread, (void *)worker)) errx(1, "no thread");
    pthread_barrier_wait(&all_started);
    if (gated) {
        for (long worker = 0; worker <= threads; worker++) printf("%d ", thread_ids[worker]);
        printf("\n");
        fflush(stdout);
        read_until('\n');
    }

    double start = now_ms();
    // Fork before the threads start work: fork write-protects pages, which would then fault twice.
    for (long child = 1; child <= children; child++) {
        pid_t pid = fork();
        if (pid < 0) err(1, "fork");
        if (pid == 0) {
            work(threads + child);
            _exit(0);
        }
    }
    pthread_barrier_wait(&released);
    work(0);
    for (long worker = 1; worker <= threads; worker++) pthread_join(handles[worker], NULL);
    for (int status; wait(&status) > 0;)
        if (status != 0) errx(1, "a child failed");

    if (timed) printf("%.3f\n", now_ms() - start);
    if (gated) {
        printf("done\n");
        fflush(stdout);
        read_until(EOF);
    }
}
