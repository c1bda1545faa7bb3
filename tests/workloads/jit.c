// Imitates a JIT compiler by running the given steps. It first prints the path of its perf map.
//
// usage: jit STEP...
//   name=LINE    appends a line to the perf map
//   run=OFFSET   takes 100 page faults in code at that hexadecimal offset from 0x200000000000
//   spin=OFFSET  repeats `run` until a line of input arrives
//   load=OFFSET,NAME  records an 8-byte function in the jitdump file, in the current folder
//   move=FROM,TO      records in the jitdump file that a function has moved
//   cpu=N        moves to that CPU
//   wait         prints a line, and reads one
//   forget       deletes the perf map
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { PAGE = 4096, FAULTS = 100 };

// Machine code that stores a byte through its first argument, and returns.
#ifdef __x86_64__
static const unsigned char STORE[] = {0x88, 0x07, 0xc3};
#else
static const unsigned STORE[] = {0x39000000, 0xd65f03c0};
#endif

static void run(char *code) {
    char *pages = mmap(0, FAULTS * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, STORE, sizeof STORE);
    __builtin___clear_cache(code, code + sizeof STORE);
    for (int page = 0; page < FAULTS; page++) ((void (*)(char *))code)(pages + page * PAGE);
    munmap(pages, FAULTS * PAGE);
}

// Appends a jitdump record. `body` is what follows the pid, tid and vma in a load or a move record.
static void add_to_dump(uint32_t kind, const void *body, uint32_t len) {
    static int dump;
    if (!dump) {
        char name[64];
        sprintf(name, "jit-%d.dump", getpid());
        uint32_t header[10] = {0x4A695444, 1, sizeof header};
        dump = open(name, O_RDWR | O_CREAT, 0600);
        if (write(dump, header, sizeof header) < 0) err(1, "%s", name);
        mmap(0, PAGE, PROT_READ | PROT_EXEC, MAP_PRIVATE, dump, 0);
    }
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    uint64_t head[4] = {kind | (sizeof head + len) << 32, now.tv_sec * 1000000000 + now.tv_nsec};
    if (write(dump, head, sizeof head) < 0 || write(dump, body, len) < 0) err(1, "write");
}

int main(int argc, char **argv) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    char *code = mmap((void *)0x200000000000, PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, flags, -1, 0);
    if (code == MAP_FAILED) err(1, "mmap");
    char path[64];
    sprintf(path, "/tmp/perf-%d.map", getpid());
    setlinebuf(stdout);
    puts(path);
    for (char **step = argv + 1; step < argv + argc; step++) {
        char *value = strchr(*step, '=');
        if (!strncmp(*step, "name=", 5)) {
            FILE *map = fopen(path, "a");
            if (!map || fprintf(map, "%s\n", value + 1) < 0 || fclose(map)) err(1, "%s", path);
        } else if (!strncmp(*step, "run=", 4)) {
            run(code + strtol(value + 1, 0, 16));
        } else if (!strncmp(*step, "spin=", 5)) {
            while (!poll(&(struct pollfd){0, POLLIN}, 1, 5)) run(code + strtol(value + 1, 0, 16));
            getchar();
        } else if (!strncmp(*step, "load=", 5)) {
            uint64_t body[12] = {(uint64_t)code + strtol(value + 1, &value, 16), 8};
            strncpy((char *)(body + 3), value + 1, 63);
            add_to_dump(0, body, sizeof body);
        } else if (!strncmp(*step, "move=", 5)) {
            uint64_t body[4] = {(uint64_t)code + strtol(value + 1, &value, 16), 0, 8};
            body[1] = (uint64_t)code + strtol(value + 1, 0, 16);
            add_to_dump(1, body, sizeof body);
        } else if (!strncmp(*step, "cpu=", 4)) {
            cpu_set_t cpus = {0};
            CPU_SET(atoi(value + 1), &cpus);
            if (sched_setaffinity(0, sizeof cpus, &cpus)) err(1, "%s", *step);
        } else if (!strcmp(*step, "wait")) {
            puts("");
            getchar();
        } else if (!strcmp(*step, "forget")) {
            unlink(path);
        } else {
            errx(2, "no such step");
        }
    }
}
