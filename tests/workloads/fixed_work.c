// Does a fixed amount of work in three functions, which take turns and have 50, 30 and 20% of it.
//
// usage: fixed_work ROUNDS PERCENT
//
// The second function does PERCENT more.
#include <stdlib.h>

// A chain of multiplications takes the same time wherever its code lies.
#define WORK(name)                                                    \
    __attribute__((noipa, optimize("O2"))) long name(long value, long turns) { \
        while (turns--) value = value * value + 1;                    \
        return value;                                                 \
    }

WORK(first)
WORK(second)
WORK(third)

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    long value = 0, percent = atol(argv[2]);
    for (long round = atol(argv[1]); round > 0; round--) {
        value = third(second(first(value, 5000000), 30000 * (100 + percent)), 2000000);
    }
    return value == 42;
}
