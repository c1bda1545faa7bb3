// Two processes with two threads each handle short requests of three kinds, one right after another.
// Each kind runs in a function of its own, and one also sleeps while it holds a lock.
//
// usage: shop REQUESTS
#define _GNU_SOURCE
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))
#define SPIN for (volatile long turn = 0; turn < 700000; turn++) {}

__thread const char *kind;
static pthread_mutex_t ledger_lock = PTHREAD_MUTEX_INITIALIZER;
static long requests;

KEPT void browse(void) { SPIN }
KEPT void render(void) { SPIN }

KEPT void pay(void) {
    pthread_mutex_lock(&ledger_lock);
    usleep(1500);
    SPIN
    pthread_mutex_unlock(&ledger_lock);
}

KEPT void handle(int number) {
    void (*const steps[])(void) = {browse, render, pay};
    steps[number]();
    __asm__ volatile("");
}

static void *serve(void *seed) {
    static const char *const kinds[] = {"browse", "it's \"quoted\" *\\", NULL};
    unsigned state = (unsigned long)seed;
    for (long request = 0; request < requests; request++) {
        int number = rand_r(&state) % 3;
        kind = kinds[number];
        handle(number);
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 2) return 2;
    requests = atol(argv[1]);
    long is_parent = fork() != 0;
    pthread_t other;
    pthread_create(&other, NULL, serve, (void *)(2 + is_parent));
    serve((void *)(4 + is_parent));
    pthread_join(other, NULL);
    if (is_parent) wait(NULL);
}
