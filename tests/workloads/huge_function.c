// Takes page faults at one instruction that lies exactly 4 MiB into its function.
//
// usage: huge_function FAULTS
#include <stdlib.h>
#include <sys/mman.h>

void huge(char *pages, long count);

__asm__(".text\n.globl huge\n.type huge, %function\nhuge:\n"
#ifdef __x86_64__
        "jmp 1f\n.org huge + 0x400000, 0x90\n"
        "1: movb $1, (%rdi)\nadd $4096, %rdi\ndec %rsi\njnz 1b\nret\n"
#else
        "b 1f\n.fill 0xfffff, 4, 0xd503201f\n"
        "1: strb w1, [x0]\nadd x0, x0, 4096\nsubs x1, x1, 1\nb.ne 1b\nret\n"
#endif
        ".size huge, . - huge\n");

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    long count = atol(argv[1]);
    char *pages = mmap(0, count * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return 1;
    madvise(pages, count * 4096, MADV_NOHUGEPAGE);
    huge(pages, count);
}
