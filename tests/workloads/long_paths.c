// Waits for a line, maps one file as code under COUNT paths of nearly 4 KB, and prints a line.
//
// usage: long_paths FOLDER COUNT
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

int main(int argc, char **argv) {
    if (argc != 3 || chdir(argv[1])) return 2;
    char name[256] = {0};
    memset(name, 'x', 250);
    for (int depth = 0; depth < 15; depth++) {
        if (mkdir(name, 0700) || chdir(name)) err(1, "mkdir");
    }
    close(creat("file", 0600));
    getchar();
    for (int number = 0; number < atoi(argv[2]); number++) {
        sprintf(name, "%d", number);
        int file = link("file", name) ? -1 : open(name, O_RDONLY);
        if (mmap(0, 4096, PROT_READ | PROT_EXEC, MAP_PRIVATE, file, 0) == MAP_FAILED) err(1, "mmap");
        close(file);
        // Pause, so that the ring does not overflow and lose MMAP2 records.
        if (number % 10 == 0) usleep(1000);
    }
    dprintf(1, "\n");
    getchar();
}
