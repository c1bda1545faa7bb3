// Waits a known number of times on each of several objects, which it makes in the current folder.
//
// usage: objects [stuck]
//
// The thread `waiter` does the waiting, and the main thread ends each wait once it has begun. It prints
// the names of the pipe, of the TCP peer and of the lock on the heap.
//   stuck  Only block on `table_lock` until the input ends, and print a line once blocked.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
const char *volatile phase;

// A descriptor to wait on and one that ends the wait, or else a lock.
static struct {
    int waits, in, out, is_polled;
    pthread_mutex_t *lock;
} objects[8];
static int object_count;
static atomic_int waiter_id, allowed, begun, ended;

static void *wait_on_each(void *unused) {
    pthread_setname_np(pthread_self(), "waiter");
    phase = strdup("waiting");
    waiter_id = gettid();
    for (int index = 0; index < object_count; index++) {
        for (int turn = 0; turn < objects[index].waits; turn++) {
            while (allowed == begun) sched_yield();
            begun++;
            char byte;
            if (objects[index].is_polled) poll(&(struct pollfd){objects[index].in, POLLIN}, 1, -1);
            if (objects[index].lock) {
                pthread_mutex_lock(objects[index].lock), pthread_mutex_unlock(objects[index].lock);
            } else if (read(objects[index].in, &byte, 1) != 1) {
                err(1, "read");
            }
            ended++;
        }
    }
    return unused;
}

static void until_waiter_sleeps(void) {
    char path[64], text[256] = "";
    while (begun != allowed) usleep(200);
    sprintf(path, "/proc/self/task/%d/stat", waiter_id);
    while (!strstr(text, ") S ")) {
        int stat = open(path, O_RDONLY);
        if (read(stat, text, sizeof text - 1) < 0) err(1, "%s", path);
        close(stat), usleep(2000);
    }
}

__attribute__((noinline)) void release_table(pthread_mutex_t *lock) {
    if (pthread_mutex_unlock(lock)) abort();
}

static void add(int waits, int in, int out, pthread_mutex_t *lock) {
    if (in < 0 || out < 0) err(1, "object %d", object_count);
    objects[object_count++] = (typeof(*objects)){waits, in, out, 0, lock};
}

static void add_fifo(int waits, const char *path) {
    mkfifo(path, 0600);
    int fifo = open(path, O_RDWR);
    add(waits, fifo, fifo, NULL);
}

static void add_socket(int waits, void *address, socklen_t size) {
    int family = *(sa_family_t *)address;
    int server = socket(family, SOCK_STREAM, 0), client = socket(family, SOCK_STREAM, 0);
    if (bind(server, address, size) || listen(server, 1) || getsockname(server, address, &size) ||
        connect(client, address, size))
        err(1, "socket");
    add(waits, client, accept(server, NULL, NULL), NULL);
}

int main(int count, char **arguments) {
    add(1, 0, 0, &table_lock);
    if (count == 1) {
        pthread_mutex_t *on_heap = calloc(1, sizeof *on_heap);
        struct sockaddr_in peer = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
        struct stat of_pipe;
        int ends[2];
        if (pipe(ends) || fstat(ends[0], &of_pipe)) err(1, "pipe");
        add(2, 0, 0, on_heap);
        add_fifo(3, "first");
        add_fifo(4, "second");
        objects[object_count - 1].is_polled = 1;
        add(5, ends[0], ends[1], NULL);
        add_socket(6, &peer, sizeof peer);
        unlink("door");
        add_socket(7, &(struct sockaddr_un){AF_UNIX, "door"}, sizeof(struct sockaddr_un));
        printf("pipe:[%lu]\n127.0.0.1:%d\n%p\n", of_pipe.st_ino, ntohs(peer.sin_port), on_heap);
    }
    pthread_t waiter;
    pthread_create(&waiter, NULL, wait_on_each, NULL);
    for (int index = 0; index < object_count; index++) {
        for (int turn = 0; turn < objects[index].waits; turn++) {
            while (ended != allowed) usleep(200);
            if (objects[index].lock) pthread_mutex_lock(objects[index].lock);
            allowed++;
            until_waiter_sleeps();
            if (count > 1) puts("blocked"), fflush(stdout);
            while (count > 1 && getchar() != EOF) {}
            if (objects[index].lock) {
                release_table(objects[index].lock);
            } else if (write(objects[index].out, "", 1) != 1) {
                err(1, "write");
            }
        }
    }
    pthread_join(waiter, NULL);
}
