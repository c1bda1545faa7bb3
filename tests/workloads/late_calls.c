// Makes calls that a probe can come too late for. To *serve* is to make a fast and a slow call of
// `handle` at once, with faults and a short wait outside them, and to append the pid to `served`.
//
// usage: late_calls RUN STEP...
//
//   serve       serves
//   fork        serves in each of three new children
//   load=PATH   loads a plug-in, serves with its `handle`, and unloads it
//   stuck       serves, but within the slow call prints a line and waits for one
//   busy        the same, but spins while it waits
//   flood       serves, with FLOOD more faults in the slow call
//   fibers      runs a slow call in each of two fibers, which take turns inside it, 5 times
//   storm       maps code thousands of times
//   wait        prints a line and waits for one
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <ucontext.h>

#include "late_calls.h"

enum { CHILDREN = 3, FLOOD = 20000 };

KEPT static void serve(typeof(handle) *handler, long run, void (*extra)(long run)) {
    handler(run, SLOW, extra);
    touch(run, OUTSIDE, PAGES);
    usleep(2000);
    handler(run, FAST, NULL);
    touch(run, OUTSIDE, PAGES);
    dprintf(open("served", O_WRONLY | O_CREAT | O_APPEND, 0644), "%d\n", getpid());
}

KEPT static void await_line(long run) {
    char byte;
    dprintf(1, "\n");
    while (read(0, &byte, 1) < 0)
        for (volatile int turn = 0; turn < 100000; turn++) {}
}

static void flood(long run) { touch(run, SLOW, FLOOD); }

static ucontext_t fibers[2], outside;
static int running_fiber;

static void yield(long run) {
    running_fiber ^= 1;
    swapcontext(&fibers[!running_fiber], &fibers[running_fiber]);
}

static void run_fiber(int run) {
    for (int turn = 0; turn < 5; turn++) handle(run, SLOW, yield);
}

static void run_fibers(long run) {
    static char stacks[2][1 << 16];
    for (int index = 0; index < 2; index++) {
        getcontext(&fibers[index]);
        fibers[index].uc_stack = (stack_t){.ss_sp = stacks[index], .ss_size = sizeof stacks[index]};
        fibers[index].uc_link = &outside;
        makecontext(&fibers[index], (void (*)(void))run_fiber, 1, (int)run);
    }
    swapcontext(&outside, &fibers[0]);
}

static void storm(void) {
    int file = open("/proc/self/exe", O_RDONLY);
    for (int turn = 0; turn < 3000; turn++) munmap(mmap(0, PAGE, PROT_EXEC, MAP_PRIVATE, file, 0), PAGE);
}

int main(int argc, char **argv) {
    long run = atol(argv[1]);
    for (char **step = argv + 2; *step; step++) {
        if (!strcmp(*step, "serve")) {
            serve(handle, run, NULL);
        } else if (!strcmp(*step, "fork")) {
            for (int child = 0; child < CHILDREN; child++)
                if (!fork()) serve(handle, run, NULL), _exit(0);
            while (wait(NULL) > 0) {}
        } else if (!strncmp(*step, "load=", 5)) {
            void *plug_in = dlopen(*step + 5, RTLD_NOW);
            if (!plug_in) errx(1, "%s", dlerror());
            serve(dlsym(plug_in, "handle"), run, NULL);
            dlclose(plug_in);
        } else if (!strcmp(*step, "stuck") || !strcmp(*step, "busy")) {
            fcntl(0, F_SETFL, **step == 'b' ? O_NONBLOCK : 0);
            serve(handle, run, await_line);
        } else if (!strcmp(*step, "flood")) {
            serve(handle, run, flood);
        } else if (!strcmp(*step, "fibers")) {
            run_fibers(run);
        } else if (!strcmp(*step, "storm")) {
            storm();
        } else if (!strcmp(*step, "wait")) {
            await_line(run);
        } else {
            errx(2, "no step %s", *step);
        }
    }
}
