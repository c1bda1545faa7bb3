// Makes many distinct copies of a binary in the current folder, and uses each once.
//
// usage: many_binaries load|run FILE COUNT keep|delete
//
// `load` opens each copy as a library and takes a page fault in its `touch`. `run` starts each as a
// program, with the arguments `0 2 2`. `delete` removes each one 2,000 copies later. After every
// 100 copies, `run` prints its parent's resident set size, in KiB.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define BUILD_ID_NOTE "\4\0\0\0\24\0\0\0\3\0\0\0GNU"
#define KEPT_FOR_A_WHILE 2000

static void load(char *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) errx(1, "%s", dlerror());
    int (*touch)(char *) = dlsym(library, "touch");
    char *page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    touch(page);
    munmap(page, 4096);
    dlclose(library);
}

static void run(char *path) {
    pid_t pid;
    int status;
    if (posix_spawn(&pid, path, NULL, NULL, (char *[]){path, "0", "2", "2", NULL}, NULL) != 0) errx(1, "spawn");
    if (waitpid(pid, &status, 0) != pid || status != 0) errx(1, "%s failed", path);
}

static void print_parents_memory(void) {
    char path[64];
    long pages;
    snprintf(path, sizeof path, "/proc/%d/statm", getppid());
    FILE *file = fopen(path, "r");
    if (!file || fscanf(file, "%*d %ld", &pages) != 1) err(1, "%s", path);
    fclose(file);
    dprintf(1, "%ld\n", pages * getpagesize() / 1024);
}

int main(int argc, char **argv) {
    static char bytes[1 << 20];
    if (argc != 5) errx(2, "bad arguments");
    long len = read(open(argv[2], O_RDONLY), bytes, sizeof bytes);
    char *note = len > 0 ? memmem(bytes, len, BUILD_ID_NOTE, sizeof BUILD_ID_NOTE) : NULL, path[300];
    if (!note) errx(1, "%s has no build id", argv[2]);
    int runs = strcmp(argv[1], "run") == 0;
    for (int number = 1; number <= atoi(argv[3]); number++) {
        memcpy(note + sizeof BUILD_ID_NOTE, &number, sizeof number);
        snprintf(path, sizeof path, "./%s-%d", basename(argv[2]), number);
        int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0755);
        if (write(file, bytes, len) != len || close(file) != 0) err(1, "%s", path);
        (runs ? run : load)(path);
        snprintf(path, sizeof path, "./%s-%d", basename(argv[2]), number - KEPT_FOR_A_WHILE);
        if (strcmp(argv[4], "delete") == 0) unlink(path);
        if (runs && number % 100 == 0) print_parents_memory();
    }
}
