// Serves 30 orders, in each of which it takes an exact number of page faults from 0x200000000000 on.
// Meanwhile its variables, and the arguments of `serve` and of a USDT probe, describe the order.
//
// usage: labelled [wait] [library PATH] [fork] [many]
//
// There are ten orders of each of three kinds, with 1, 2 and 3 faults each. After them come 5 faults
// with null pointers, and 7 with pointers to nowhere.
//   wait     Print a line, wait for one, work, print another, and wait for the end of input.
//   library  Load liblabelled, whose variables then describe the order too.
//   fork     Do the work in a child process, and there on a second thread.
//   many     Serve 600 orders instead, each with a number of its own and one fault.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define BASE ((char *)0x200000000000)
#define NOWHERE ((void *)0x100000000000)

#define MARKER(name, number, text)                                                              \
    __asm__ volatile("1: nop\n.pushsection .note.stapsdt, \"\", \"note\"\n.balign 4\n"          \
                     ".4byte 8, 3f - 2f, 3\n.asciz \"stapsdt\"\n2: .8byte 1b, 0, 0\n"           \
                     ".asciz \"shop\", \"" #name "\", \"8@%0 8@%1\"\n3: .balign 4\n.popsection" \
                     :: "r"((long)(number)), "r"(text) : "memory")

struct view {
    const char *start;
    size_t length;
};

struct customer {
    char name[8];
    unsigned is_new : 1, rank : 3;
};

struct order {
    long kind;
    short change;
    struct customer *customer;
    struct view item;
};

int kind;
const char *query;
const char *constant;
char *long_text;
struct order *current;
long prices[3];
__thread long own_kind;

// Its page is not mapped in, since nothing reads it.
static const char UNREAD[1 << 20] = {[1 << 19] = 'f', 'a', 'r'};

static void (*tell_library)(long, const char *);
static int has_many;

__attribute__((noinline)) void take_faults(long count) {
    static long taken;
    while (count--) ((volatile char *)BASE)[taken++ * getpagesize()] = 1;
}

__attribute__((noipa)) void serve(struct order *order, int number, const char *text) {
    MARKER(start, number, text);
    take_faults(has_many ? 1 : order->kind);
    MARKER(done, number, text);
}

static void *work(void *unused) {
    static const char *const QUERIES[] = {"SELECT %d", "UPDATE t2  SET a = 'it''s %d'", "<b>\033%d;"};
    static const char *const ITEMS[] = {"tea, hot", "jam, red", "ham, raw"};
    struct customer customers[] = {{"ann", 1, 5}, {"bob", 0, 6}, {"cyrillus", 1, 7}};
    static char filler[3000];
    long_text = memset(filler, 'x', sizeof filler - 1);
    constant = &UNREAD[1 << 19];
    for (int number = 0; number < (has_many ? 600 : 30); number++) {
        char text[64], item[16];
        int index = number % 3;
        sprintf(text, QUERIES[index], number);
        struct order order = {index + 1, -index, &customers[index], {strcpy(item, ITEMS[index]), 3}};
        own_kind = kind = index + 1, query = text, current = &order, prices[1] = 100 * kind;
        if (tell_library) tell_library(kind, text);
        serve(&order, number, text);
    }
    own_kind = kind = prices[1] = 0, query = NULL, current = NULL;
    if (tell_library) tell_library(0, NULL);
    take_faults(5);
    query = NOWHERE, current = NOWHERE;
    if (tell_library) tell_library(0, NOWHERE);
    take_faults(7);
    return unused;
}

int main(int count, char **arguments) {
    int waits = 0, forks = 0;
    for (int index = 1; index < count; index++) {
        waits |= !strcmp(arguments[index], "wait");
        forks |= !strcmp(arguments[index], "fork");
        has_many |= !strcmp(arguments[index], "many");
        if (strcmp(arguments[index], "library")) continue;
        void *library = dlopen(arguments[++index], RTLD_NOW);
        if (!library || !(tell_library = dlsym(library, "tell"))) errx(1, "%s", dlerror());
    }
    size_t size = 1024 * getpagesize();
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if (mmap(BASE, size, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) err(1, "mmap");
    madvise(BASE, size, MADV_NOHUGEPAGE);
    if (waits) puts("ready"), fflush(stdout), getchar();
    pthread_t thread;
    if (!forks) {
        work(NULL);
    } else if (fork() == 0) {
        _exit(pthread_create(&thread, NULL, work, NULL) || pthread_join(thread, NULL));
    }
    wait(NULL);
    if (waits) puts("done"), fflush(stdout);
    while (waits && getchar() != EOF) {}
}
