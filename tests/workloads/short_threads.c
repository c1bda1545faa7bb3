// Starts threads one after another, each of which exits immediately.
//
// usage: short_threads COUNT
#include <pthread.h>
#include <stdlib.h>

static void *end(void *nothing) { return nothing; }

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    for (long left = atol(argv[1]); left > 0; left--) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, end, NULL) || pthread_join(thread, NULL)) return 1;
    }
}
