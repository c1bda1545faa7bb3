// Burns CPU time in one function, called through another.
//
// usage: spin MILLISECONDS
#include <stdlib.h>
#include <time.h>

__attribute__((noinline)) void burn(void) {
    for (volatile int turn = 0; turn < 1000000; turn++) {}
}

__attribute__((noinline)) void burn_for(long milliseconds) {
    while (clock() / (CLOCKS_PER_SEC / 1000) < milliseconds) burn();
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    burn_for(atol(argv[1]));
}
