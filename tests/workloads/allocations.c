// Allocates known amounts in known functions, and prints "function allocated in_use" in bytes for each.
//
// usage: allocations SCENE SCALE [wait]
//   all     Each way to allocate and to free, on threads and in a forked child.
//   phases  Fills a cache, has a spike, and leaks. Prints the time before each, and after the last.
//   flood   Allocates SCALE blocks, prints a line, waits for one, and frees them.
//   storm   Forks, executes and starts threads while it allocates, under a hail of signals.
//   busy    Does nothing but allocate and free, and leaks one block in fifty.
//   fills   The same, but draws each size with rand(), and fills the block.
//   churn   Like busy, but leaks none.
//   wait    Print a line, wait for one, work, print "done", and wait for the end of input.
#define _GNU_SOURCE
#include <err.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SCENE __attribute__((noinline, noclone))

const char *volatile phase;
static long scale;

static inline __attribute__((always_inline)) void *used(void *block) {
    if (!block) err(1, "no memory");
    __asm__ volatile("" :: "r"(block) : "memory");
    return block;
}

static void say(const char *line) {
    if (write(1, line, strlen(line)) < 0) err(1, "write");
}

// printf would allocate a buffer.
static void tell(const char *function, long allocated, long in_use) {
    char line[80];
    snprintf(line, sizeof line, "%s %ld %ld\n", function, allocated, in_use);
    say(line);
}

static void await_line(void) {
    char byte;
    while (read(0, &byte, 1) == 1 && byte != '\n') {}
}

static size_t size_of(long index) { return 16 + index * 7919 % 501; }

SCENE void churns(void) {
    long allocated = 0;
    for (long index = 0; index < 50 * scale; index++) {
        free(used(malloc(size_of(index))));
        allocated += size_of(index);
    }
    tell(__func__, allocated, 0);
}

SCENE void leaks_rarely(void) {
    long allocated = 0, in_use = 0;
    for (long index = 0; index < 50 * scale; index++) {
        void *block = used(malloc(size_of(index)));
        allocated += size_of(index);
        if (index % 50) free(block);
        else in_use += size_of(index);
    }
    tell(__func__, allocated, in_use);
}

SCENE void fills(void) {
    for (long index = 0; index < 50 * scale; index++) {
        size_t size = 16 + rand() % 501;
        void *block = used(memset(used(malloc(size)), index, size));
        if (index % 50) free(block);
    }
}

SCENE void grows(void) {
    for (long index = 0; index < scale; index++) {
        void *block = NULL;
        for (size_t size = 100; size <= 400; size += 100) block = used(realloc(block, size));
    }
    tell(__func__, 1000 * scale, 400 * scale);
}

SCENE void aligns(void) {
    for (long index = 0; index < scale; index++) {
        void *block;
        if (posix_memalign(&block, 64, 100)) errx(1, "no memory");
        used(block);
        used(calloc(10, 20));
        free(used(aligned_alloc(64, 256)));
        free(used(memalign(128, 128)));
    }
    tell(__func__, 684 * scale, 300 * scale);
}

SCENE void keeps_a_large_one(void) {
    used(malloc(3 << 20));
    tell(__func__, 3 << 20, 3 << 20);
}

SCENE void *hands_over(void *list) {
    for (long index = 0; index < scale; index++) {
        void **block = used(malloc(500));
        *block = list;
        list = block;
    }
    tell(__func__, 500 * scale, 0);
    return list;
}

static void *free_list(void *list) {
    for (void *next; list; list = next) {
        next = *(void **)list;
        free(list);
    }
    return NULL;
}

SCENE void *keeps_on_a_thread(void *unused) {
    for (long index = 0; index < scale; index++) used(malloc(300));
    tell(__func__, 300 * scale, 300 * scale);
    return NULL;
}

SCENE void *keeps_before_the_fork(void *list) {
    for (long index = 0; index < scale; index++) {
        void **block = used(malloc(200));
        *block = list;
        list = block;
    }
    tell(__func__, 200 * scale, 200 * scale);
    return list;
}

SCENE void keeps_in_a_child(void) {
    for (long index = 0; index < scale; index++) used(malloc(600));
    tell(__func__, 600 * scale, 600 * scale);
}

static void *on_thread(void *(*work)(void *), void *argument) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, argument);
    pthread_join(thread, &argument);
    return argument;
}

static void all(void) {
    phase = "alone";
    churns(), leaks_rarely(), grows(), aligns(), keeps_a_large_one();
    phase = "together";
    on_thread(free_list, on_thread(hands_over, NULL));
    on_thread(keeps_on_a_thread, NULL);
    void *inherited = keeps_before_the_fork(NULL);
    int done[2], alive[2];
    char byte;
    if (pipe(done) || pipe(alive)) err(1, "pipe");
    if (fork() == 0) {
        // The parent still has these, at the same addresses.
        free_list(inherited);
        keeps_in_a_child();
        close(done[1]), close(alive[1]);
        _exit(read(alive[0], &byte, 1));
    }
    close(done[1]);
    if (read(done[0], &byte, 1)) errx(1, "the child spoke");
}

static void tell_time(void) {
    struct timespec now;
    usleep(100000);
    clock_gettime(CLOCK_MONOTONIC, &now);
    tell("time", now.tv_sec, now.tv_nsec);
    usleep(100000);
}

static inline __attribute__((always_inline)) void *mebibytes(long count) {
    void *list = NULL;
    for (long index = 0; index < count * scale; index++) {
        void **block = memset(used(malloc(1 << 20)), 1, 1 << 20);
        *block = list;
        list = block;
    }
    return list;
}

SCENE void fills_cache(void) { used(mebibytes(4)); }
SCENE void *spikes(void) { return used(mebibytes(10)); }
SCENE void leaks(void) { used(mebibytes(2)); }

static void phases(void) {
    tell_time();
    fills_cache();
    tell_time();
    void *spike = spikes();
    tell_time();
    free_list(spike);
    leaks();
    tell_time();
}

static void flood(void) {
    void *list = hands_over(NULL);
    await_line();
    free_list(list);
}

static void on_alarm(int signal) {}

static void *keep_busy(void *rounds) {
    for (long index = 0; index < (long)rounds; index++) {
        char *block = memset(used(malloc(size_of(index))), index, size_of(index));
        block = used(realloc(block, 2 * size_of(index)));
        if (block[size_of(index) - 1] != (char)index) errx(1, "a block has changed");
        free(block);
    }
    return NULL;
}

static void storm(void) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm, .sa_flags = SA_RESTART}, NULL);
    pthread_t others[2];
    for (int index = 0; index < 2; index++)
        pthread_create(&others[index], NULL, keep_busy, (void *)(5000 * scale));
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
    for (long round = 0; round < scale; round++) {
        int status;
        if (fork() == 0) {
            on_thread(keep_busy, (void *)1000);
            if (round % 2) execlp("true", "true", NULL);
            _exit(round % 2);
        }
        if (wait(&status) < 0 || status) errx(1, "a child has failed");
    }
    for (int index = 0; index < 2; index++) pthread_join(others[index], NULL);
}

int main(int count, char **arguments) {
    if (count < 3) errx(2, "usage: allocations SCENE SCALE [wait]");
    const char *scene = arguments[1];
    scale = atol(arguments[2]);
    if (count > 3) say("ready\n"), await_line();
    if (!strcmp(scene, "all")) all();
    if (!strcmp(scene, "phases")) phases();
    if (!strcmp(scene, "flood")) flood();
    if (!strcmp(scene, "storm")) storm();
    if (!strcmp(scene, "busy")) leaks_rarely();
    if (!strcmp(scene, "fills")) fills();
    if (!strcmp(scene, "churn")) churns();
    if (count > 3) say("done\n"), await_line();
}
