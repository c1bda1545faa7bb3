// Writes to the word at a fixed address, then reads it, for breakpoints to count.
//
// usage: watched WRITES READS
#include <stdlib.h>
#include <sys/mman.h>

int main(int argc, char **argv) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    volatile long *word = mmap((void *)0x200000000000, 8, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (argc != 3 || word == MAP_FAILED) return 2;
    for (long left = atol(argv[1]); left > 0; left--) *word = left;
    for (long left = atol(argv[2]); left > 0; left--) (void)*word;
}
