// Starts many tasks, each of which takes one page fault in the WANTED range of faults.c.
//
// usage: crowd threads|processes COUNT
//
// Threads all exist at once, and processes run in batches. Like `faults -g`, it prints its pid,
// waits for a line, works, prints "done" and waits for the end of input.
#define _GNU_SOURCE
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define WANTED_BASE 0x200000000000
#define BATCH 100

static pthread_barrier_t released;

__attribute__((noinline)) void touch_wanted(volatile char *page) { *page = 1; }

static void *run_thread(void *page) {
    pthread_barrier_wait(&released);
    touch_wanted(page);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "bad arguments");
    long count = atol(argv[2]), page_size = sysconf(_SC_PAGESIZE);
    long threads = strcmp(argv[1], "threads") == 0 ? count : 0;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    char *pages = mmap((void *)WANTED_BASE, count * page_size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) err(1, "mmap");
    madvise(pages, count * page_size, MADV_NOHUGEPAGE);

    pthread_t *handles = calloc(count, sizeof *handles);
    pthread_attr_t small_stack;
    pthread_attr_init(&small_stack);
    pthread_attr_setstacksize(&small_stack, 1 << 17);
    pthread_barrier_init(&released, NULL, threads + 1);
    for (long task = 0; task < threads; task++)
        if (pthread_create(&handles[task], &small_stack, run_thread, pages + task * page_size))
            errx(1, "no thread");
    dprintf(1, "%d\n", getpid());
    getchar();

    pthread_barrier_wait(&released);
    for (long task = 0; task < threads; task++) pthread_join(handles[task], NULL);
    for (long task = threads; task < count; task++) {
        pid_t pid = fork();
        if (pid < 0) err(1, "fork");
        if (pid == 0) {
            touch_wanted(pages + task * page_size);
            _exit(0);
        }
        if (task % BATCH == 0 || task == count - 1)
            while (wait(NULL) > 0) {}
    }
    dprintf(1, "done\n");
    while (getchar() != EOF) {}
}
