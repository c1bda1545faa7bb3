// Takes page faults in functions with known names. Its arguments are steps, which run in order.
//
// A step that faults touches pages from 0x200000000000 + (its index << 36), so the address of a
// fault tells which step took it. These steps take faults:
//   parse      in json_parse, called by handle_request
//   emit       in json_emit, called by flush_log
//   next       in json::Reader::next(), alias reader_next, called by flush_log
//   read       in the kernel, under fill_from_kernel
//   load=PATH  in a library's function, called by handle_request; prints its address and unloads it
//   jit        in generated code, named jitted_store in /tmp/perf-PID.map (x86-64); prints the pid
// The other steps:
//   pages=N    sets the number of pages per step, and of calls per `write` step
//   write=N    writes N bytes to /dev/null, under flush_writes
//   name=NAME  renames the thread
//   thread     runs the steps up to `end` in a thread, and waits for it; fork does so in a child
//   exec=NAME  executes another build of this program, which runs the remaining steps
//   rest       sleeps, so that a profiler catches up
//   hold       makes each later `load` sleep before it takes its faults
//   wait       prints the pid, and waits for a line
#include "scenes.h"

#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static char **arguments;
static long pages = 20, hold_us;

TOUCHER(json_parse, 1)
TOUCHER(json_emit, 2)
TOUCHER(_ZN4json6Reader4nextEv, 3)
toucher reader_next __attribute__((alias("_ZN4json6Reader4nextEv")));

static char *region(long step) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    long bytes = pages * getpagesize();
    char *start = mmap((char *)0x200000000000 + (step << 36), bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) err(1, "mmap");
    madvise(start, bytes, MADV_NOHUGEPAGE);
    return start;
}

SEPARATE void handle_request(long step, toucher *touch) { touch(region(step), pages); }
SEPARATE void flush_log(long step, toucher *touch) { touch(region(step), pages); }

SEPARATE void fill_from_kernel(long step) {
    char *start = region(step);
    int zero = open("/dev/zero", O_RDONLY);
    for (long page = 0; page < pages; page++)
        if (read(zero, start + page * getpagesize(), 1) != 1) err(1, "read");
    close(zero);
}

SEPARATE void flush_writes(long bytes) {
    static char text[256];
    int null = open("/dev/null", O_WRONLY);
    for (long call = 0; call < pages; call++)
        if (write(null, text, bytes) != bytes) err(1, "write");
    close(null);
}

static void load(long step, const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) errx(1, "%s", dlerror());
    toucher *touch = *(toucher **)dlsym(library, "entry");
    if (hold_us) usleep(hold_us);
    handle_request(step, touch);
    dprintf(1, "%p\n", touch);
    dlclose(library);
}

static void jit(long step) {
    static const char store_and_return[] = {0xc6, 0x07, 0x01, 0xc3};
    int everything = PROT_READ | PROT_WRITE | PROT_EXEC;
    char *code = mmap(NULL, 4096, everything, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), path[64];
    memcpy(code, store_and_return, sizeof store_and_return);
    snprintf(path, sizeof path, "/tmp/perf-%d.map", getpid());
    dprintf(open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, 0644), "%lx 4 jitted_store\n", (long)code);
    dprintf(1, "%d\n", getpid());
    char *start = region(step);
    for (long page = 0; page < pages; page++) ((void (*)(char *))code)(start + page * getpagesize());
}

static void *run(void *first) {
    for (long step = (long)first; arguments[step]; step++) {
        char *word = arguments[step], *value = strchr(word, '=') ? strchr(word, '=') + 1 : "", byte;
#define IS(name) (strncmp(word, name, strlen(name)) == 0)
        if (IS("parse")) handle_request(step, json_parse);
        else if (IS("emit")) flush_log(step, json_emit);
        else if (IS("next")) flush_log(step, reader_next);
        else if (IS("read")) fill_from_kernel(step);
        else if (IS("load=")) load(step, value);
        else if (IS("jit")) jit(step);
        else if (IS("pages=")) pages = atol(value);
        else if (IS("write=")) flush_writes(atol(value));
        else if (IS("name=")) prctl(PR_SET_NAME, value);
        else if (IS("rest")) usleep(30000);
        else if (IS("hold")) hold_us = 30000;
        else if (IS("end")) break;
        else if (IS("wait")) {
            dprintf(1, "%d\n", getpid());
            while (read(0, &byte, 1) == 1 && byte != '\n') {}
        } else if (IS("exec=")) {
            char next[32];
            snprintf(next, sizeof next, "%ld", step + 1);
            setenv("FIRST_STEP", next, 1);
            execvp(value, arguments - 1);
            err(1, "exec");
        } else if (IS("thread") || IS("fork")) {
            pthread_t thread;
            int status = 0;
            if (IS("thread")) status = pthread_create(&thread, NULL, run, (void *)step + 1) || pthread_join(thread, NULL);
            else if (fork() == 0) _exit(run((void *)step + 1) != NULL);
            else wait(&status);
            if (status != 0) errx(1, "%s failed", word);
            while (strcmp(arguments[step], "end") != 0) step++;
        } else errx(2, "unknown step %s", word);
    }
    return NULL;
}

int main(int argc, char **argv) {
    arguments = argv + 1;
    run((void *)atol(getenv("FIRST_STEP") ?: "0"));
}
