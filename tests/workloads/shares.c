// Spends 60, 30 and 10% of its time in three functions, until it is killed. It prints a line first.
#include <stdio.h>
#include <stdlib.h>

#define APART __attribute__((noinline, noclone))

APART void burn(long turns) {
    for (volatile long turn = 0; turn < turns; turn++) {}
}

APART void sixty(long unit) { burn(6 * unit); }
APART void thirty(long unit) { burn(3 * unit); }
APART void ten(long unit) { burn(unit); }

int main(void) {
    dprintf(1, "\n");
    for (;;) {
        // Rounds of a fixed length could run in lockstep with the sampling timer.
        long unit = 5000 + rand() % 5000;
        sixty(unit);
        thirty(unit);
        ten(unit);
    }
}
