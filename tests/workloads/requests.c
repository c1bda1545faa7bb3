// Eight threads each handle 40 requests, of which one in twenty takes a slow path that sleeps. A
// slow request faults in WANTED at its start and its end. Fast requests, and the code between
// requests, fault in OTHER. Prints a checksum. Compiled as C++, it also has `handle_throwing`.
//
// usage: requests HANDLER [wait]
#pragma GCC optimize("O2")
#include <pthread.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))
#define WANTED ((char *)0x200000000000)
#define OTHER ((char *)0x300000000000)
enum { THREADS = 8, REQUESTS = 40, PAGE = 4096, SLOW_US = 300000, REGION = 1 << 24 };

// A USDT probe that fires only while its semaphore shows that a tracer is attached.
#define MARKER(name)                                                                              \
    if (name##_semaphore) __asm__ volatile(                                                       \
        "1: nop\n.pushsection .note.stapsdt, \"\", \"note\"\n.balign 4\n.4byte 8, 3f - 2f, 3\n"   \
        ".asciz \"stapsdt\"\n2: .8byte 1b, 0, " #name "_semaphore\n"                              \
        ".asciz \"shop\", \"" #name "\", \"\"\n3: .balign 4\n.popsection" ::: "memory")
__attribute__((section(".probes"), used)) volatile unsigned short order__start_semaphore, order__done_semaphore;

struct request {
    int is_slow, page;
    jmp_buf escape;
};

static inline __attribute__((always_inline)) void touch(struct request *request, int is_wanted) {
    *(volatile char *)((is_wanted ? WANTED : OTHER) + PAGE * request->page++) = 1;
}

KEPT static void slow_path(void) {
    usleep(SLOW_US);
    __asm__ volatile("");
}

static inline __attribute__((always_inline)) int work(struct request *request) {
    touch(request, request->is_slow);
    if (request->is_slow) slow_path();
    touch(request, request->is_slow);
    return request->page;
}

KEPT int handle(struct request *request) { return work(request); }

KEPT int handle_recursively(struct request *request, int depth) {
    if (depth == 0) {
        if (request->is_slow) slow_path();
        return 1;
    }
    if (depth == 3) touch(request, request->is_slow);
    int below = handle_recursively(request, depth - 1);
    if (depth == 3) touch(request, request->is_slow);
    __asm__ volatile("" : "+r"(below));
    return below + request->page;
}

static int recur(struct request *request) { return handle_recursively(request, 3); }

KEPT static int finish(struct request *request) { return work(request); }
KEPT int handle_by_jump(struct request *request) { return request->page < 0 ? 0 : finish(request); }

static int (*volatile finisher)(struct request *) = finish;
KEPT int handle_by_pointer(struct request *request) { return request->page < 0 ? 0 : finisher(request); }

KEPT int handle_and_escape(struct request *request) { longjmp(request->escape, work(request)); }

KEPT int handle_and_exit(struct request *request) {
    int result = work(request);
    if (request->is_slow) pthread_exit(0);
    return result;
}

KEPT int handle_for_ever(struct request *request) {
    if (request->is_slow) puts("stuck"), fflush(stdout), pause();
    return request->page;
}

KEPT int handle_marked(struct request *request) {
    MARKER(order__start);
    int result = work(request);
    MARKER(order__done);
    return result;
}

KEPT int handle_marked_and_wait(struct request *request) {
    MARKER(order__start);
    int result = handle_for_ever(request);
    MARKER(order__done);
    return result;
}

#ifdef __cplusplus
struct Guard {
    request *guarded;
    KEPT ~Guard() { touch(guarded, guarded->is_slow); }
};

KEPT static void fail(request *request) {
    touch(request, request->is_slow);
    if (request->is_slow) slow_path();
    throw request->page;
}

namespace shop {
template <typename T> KEPT int handle_throwing(T *request) {
    Guard guard{request};
    fail(request);
    return 0;
}
}

KEPT static int catching(request *request) {
    try {
        return shop::handle_throwing(request);
    } catch (int page) {
        touch(request, 0);
        return page;
    }
}
#endif

static const struct {
    const char *name;
    int (*call)(struct request *);
} handlers[] = {
    {"handle", handle}, {"handle_recursively", recur}, {"handle_by_jump", handle_by_jump},
    {"handle_by_pointer", handle_by_pointer}, {"handle_and_escape", handle_and_escape},
    {"handle_and_exit", handle_and_exit}, {"handle_for_ever", handle_for_ever},
    {"handle_marked", handle_marked}, {"handle_marked_and_wait", handle_marked_and_wait},
#ifdef __cplusplus
    {"shop::handle_throwing", catching},
#endif
}, *handler = handlers;

// Uses more stack than any handler, to check that its samples are not counted in a finished call.
KEPT static void between_requests(struct request *request) {
    volatile char room[512];
    room[0] = 0;
    touch(request, room[0]);
    usleep(1000);
    __asm__ volatile("");
}

static void *serve(void *thread) {
    static __thread struct request request;
    static __thread uintptr_t sum, turn;
    request.page = (uintptr_t)thread * REQUESTS * 8;
    for (; turn < REQUESTS; turn++) {
        request.is_slow = turn % 20 == 10;
        if (!setjmp(request.escape)) sum = sum * 31 + handler->call(&request);
        between_requests(&request);
    }
    return (void *)sum;
}

void serve_all(void) {
    for (char *region = WANTED; region <= OTHER; region += OTHER - WANTED) {
        if (mmap(region, REGION, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != region) exit(1);
        madvise(region, REGION, MADV_NOHUGEPAGE);
    }
    pthread_t threads[THREADS];
    uintptr_t checksum = 0;
    for (uintptr_t thread = 0; thread < THREADS; thread++) pthread_create(&threads[thread], 0, serve, (void *)thread);
    for (int thread = 0; thread < THREADS; thread++) {
        void *sum;
        pthread_join(threads[thread], &sum);
        checksum = checksum * 31 + (uintptr_t)sum;
    }
    printf("%lx\n", checksum);
    fflush(stdout);
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    while (strcmp(handler->name, argv[1])) {
        if (++handler == handlers + sizeof handlers / sizeof *handlers) return 2;
    }
    if (argc > 2 && !strcmp(argv[2], "wait")) puts("ready"), fflush(stdout), getchar();
    serve_all();
}
