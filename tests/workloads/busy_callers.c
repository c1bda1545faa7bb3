// Spins in a leaf function for about MILLISECONDS: a quarter under `wanted`, the rest under
// `other`. The calls vary in length, so that they do not run in lockstep with the sampling timer.
//
// usage: busy_callers MILLISECONDS
#include <stdlib.h>
#include <time.h>

static volatile long sink;

__attribute__((noipa)) void turn(long steps) {
    while (steps-- > 0) sink++;
}

__attribute__((noipa)) void wanted(long steps) {
    turn(steps);
    sink++;
}

__attribute__((noipa)) void other(long steps) {
    turn(3 * steps);
    sink--;
}

int main(int argc, char **argv) {
    for (clock_t end = atol(argv[1]) * (CLOCKS_PER_SEC / 1000); clock() < end;) {
        wanted(rand() % 100000);
        other(rand() % 100000);
    }
}
