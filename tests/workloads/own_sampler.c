// Has the probes of a sampler that is not recorder's, with a constant and a variable among their
// arguments. Talks like `allocations` with `wait`.
#include <stdio.h>

#define PROBE(name, arguments, ...)                                                           \
    __asm__ volatile("1: nop\n.pushsection .note.stapsdt, \"\", \"note\"\n.balign 4\n"        \
                     ".4byte 8, 3f - 2f, 3\n.asciz \"stapsdt\"\n2: .8byte 1b, 0, semaphore\n" \
                     ".asciz \"otel_memory\", \"" #name "\", \"" arguments "\"\n"             \
                     "3: .balign 4\n.popsection" :: __VA_ARGS__ : "memory")

__attribute__((section(".probes"), used)) volatile unsigned short semaphore;

__attribute__((noinline)) void take(long block) {
    volatile long weight = 1000;
    if (semaphore) PROBE(alloc, "8@%0 -4@%1 8@%2", "r"(block), "n"(10), "m"(weight));
}

__attribute__((noinline)) void give_back(long block) {
    if (semaphore) PROBE(free, "8@%0", "r"(block));
}

int main(void) {
    setbuf(stdout, NULL);
    puts("ready");
    getchar();
    for (long block = 1; block <= 30; block++) take(block << 4);
    for (long block = 1; block <= 20; block++) give_back(block << 4);
    puts("take 30000 10000\ndone");
    getchar();
}
