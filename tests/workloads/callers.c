// Takes page faults through the same functions under two callers: FAULTS under `wanted`, in the
// WANTED range of faults.c, and three times as many under `other`, in the OTHER range. It also
// compiles as C++, where `wanted` is a template in a namespace.
//
// usage: callers SCENE FAULTS [thread]
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __GLIBC__
#include <ucontext.h>
#endif

#define FRAME __attribute__((noipa))
#define INLINED static inline __attribute__((always_inline))
enum { PAGE = 4096, PAGES = 256, ROOM = 100000 };
typedef void scene(char *page);
static char *volatile pending;
// Updated after each call, so that the compiler cannot make it a tail call.
static volatile long calls;

FRAME void leaf(char *page) { *(volatile char *)page = 1; }

FRAME void descend(char *page, long depth) {
    if (depth > 1) descend(page, depth - 1); else leaf(page);
    calls = calls + 1;
}
FRAME void deep(char *page) { descend(page, 1000); }
FRAME void deeper(char *page) { descend(page, 12000); }
FRAME void bottomless(char *page) { descend(page, 40000); }

FRAME void roomy(char *page) {
    volatile char room[ROOM];
    for (int at = 0; at < ROOM; at += 1000) room[at] = 1;
    leaf(page);
    calls = calls + 1 + (room[0] & 0);
}

// Has a large stack frame, most of which is never touched.
FRAME void sparse(char *page) {
    volatile char room[ROOM];
    room[0] = 0;
    leaf(page);
    calls = calls + 1 + room[0];
}

FRAME void handler(int number) {
    leaf(pending);
    calls = calls + number;
}
FRAME void signalled(char *page) {
    pending = page;
    raise(SIGUSR1);
    calls = calls + 1;
}
FRAME void elsewhere(char *page) {
    pending = page;
    raise(SIGUSR2);
    calls = calls + 1;
}

FRAME int compare(const void *a, const void *b) {
    leaf(pending);
    return *(const int *)a - *(const int *)b;
}
FRAME void sorting(char *page) {
    int numbers[] = {2, 1};
    pending = page;
    qsort(numbers, 2, sizeof *numbers, compare);
}

// Each call is the last instruction of its inlined function, so it returns to just outside it.
INLINED void tucked_in(scene *play, char *page) { play(page); }
INLINED void tucked_away(scene *play, char *page) { play(page); }

#ifdef __cplusplus
namespace ns { template <class Page> FRAME void wanted(scene *play, Page page) {
#else
FRAME void wanted(scene *play, char *page) {
#endif
    play(page);
    calls = calls + 1;
}
#ifdef __cplusplus
} using ns::wanted;
#endif

FRAME void other(scene *play, char *page) {
    play(page);
    calls = calls + 2;
}

static const struct { const char *name; scene *play; } scenes[] = {
    {"leaf", leaf},       {"inlined", leaf},         {"coroutine", leaf},   {"deep", deep},
    {"deeper", deeper},   {"bottomless", bottomless}, {"roomy", roomy},     {"sparse", sparse},
    {"signal", signalled}, {"signal-stack", elsewhere}, {"callback", sorting},
};
static scene *chosen;
static long faults;
static int inlines;

static char *fresh_page(char *pages, long fault) {
    if (fault % PAGES == 0) madvise(pages, PAGES * PAGE, MADV_DONTNEED);
    return pages + fault % PAGES * PAGE;
}

static char *map(unsigned long address, size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED_NOREPLACE : 0);
    void *pages = mmap((void *)address, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (pages == MAP_FAILED) err(1, "mmap");
    return (char *)pages;
}

FRAME void *work(void *unused) {
    char *first = map(0x200000000000, PAGES * PAGE), *second = map(0x300000000000, PAGES * PAGE);
    stack_t signal_stack = {map(0, 16 * PAGE), 0, 16 * PAGE};
    sigaltstack(&signal_stack, NULL);
    for (long fault = 0; fault < faults; fault++) {
        char *page = fresh_page(first, fault);
        if (inlines) tucked_in(chosen, page); else wanted(chosen, page);
        for (long more = 3 * fault; more < 3 * fault + 3; more++) {
            page = fresh_page(second, more);
            if (inlines) tucked_away(chosen, page); else other(chosen, page);
        }
    }
    return unused;
}

#ifdef __GLIBC__
FRAME void coroutine(void) {
    work(NULL);
    exit(0);
}

static void switch_stacks(void) {
    ucontext_t context;
    getcontext(&context);
    context.uc_link = NULL;
    context.uc_stack.ss_sp = malloc(context.uc_stack.ss_size = 16 * PAGE);
    makecontext(&context, coroutine, 0);
    setcontext(&context);
}
#else
static void switch_stacks(void) { errx(2, "only with glibc"); }
#endif

int main(int argc, char **argv) {
    if (argc < 3) errx(2, "bad arguments");
    for (size_t index = 0; index < sizeof scenes / sizeof *scenes; index++)
        if (!strcmp(argv[1], scenes[index].name)) chosen = scenes[index].play;
    if (!chosen) errx(2, "no such scene");
    faults = atol(argv[2]);
    inlines = !strcmp(argv[1], "inlined");
    struct sigaction action;
    memset(&action, 0, sizeof action);
    action.sa_handler = handler;
    sigaction(SIGUSR1, &action, NULL);
    action.sa_flags = SA_ONSTACK;
    sigaction(SIGUSR2, &action, NULL);
    if (!strcmp(argv[1], "coroutine")) switch_stacks();
    if (argc == 3) return work(NULL) != NULL;
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 2 << 20);
    return pthread_create(&thread, &attributes, work, NULL) || pthread_join(thread, NULL);
}
