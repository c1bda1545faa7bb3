// Takes page faults in the WANTED range of faults.c, under stacks that are hard to unwind. It is
// compiled without frame pointers.
//
// usage: frames SCENE FAULTS
#pragma GCC optimize("omit-frame-pointer", "no-optimize-sibling-calls")
#include <err.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define FRAME __attribute__((noipa))
enum { PAGE = 4096, PAGES = 256 };
static char *const pages = (char *)0x200000000000;
static char *volatile pending;

FRAME void leaf(char *page) { *(volatile char *)page = 1; }
FRAME void plain(char *page) { leaf(page); }
FRAME void other(char *page) { leaf(page); }

FRAME void handler(int number) { leaf(pending); }
FRAME void signalled(char *page) {
    pending = page;
    raise(SIGUSR1);
}

// Faults inside the vDSO: the coarse clock never falls back to the system call.
FRAME void vdso(char *page) { clock_gettime(CLOCK_MONOTONIC_COARSE, (struct timespec *)page); }

FRAME void large(char *page) {
    volatile char room[20000];
    // Touch every page: the kernel's stack dump stops at the first untouched one.
    for (size_t at = 0; at < sizeof room; at += 1000) room[at] = 0;
    leaf(page + room[0]);
}

// `bare` has no unwind information, no frame pointer and no fixed frame size. The unwind
// information of `misled` points to the wrong stack slot for the return address.
void bare(char *page), misled(char *page);
#ifdef __x86_64__
asm(".pushsection .text\n"
    ".type bare, @function\n"
    "bare: push %rbp; xor %ebp, %ebp; sub %rbp, %rsp; call leaf; add %rbp, %rsp; pop %rbp; ret\n"
    ".size bare, . - bare\n"
    ".type misled, @function\n"
    "misled: .cfi_startproc; push $0x1234; call leaf; pop %rax; ret; .cfi_endproc\n"
    ".size misled, . - misled\n"
    ".popsection");
#else
void bare(char *page) { errx(2, "only on x86-64"); }
void misled(char *page) { errx(2, "only on x86-64"); }
#endif

static const struct scene {
    const char *name;
    void (*even)(char *), (*odd)(char *);
} scenes[] = {
    {"plain", plain, plain}, {"mixed", plain, other}, {"signal", signalled, signalled},
    {"vdso", vdso, vdso},    {"large", large, large}, {"bare", bare, bare},
    {"misled", misled, misled}, {"thread", plain, plain},
};
static long faults;

FRAME void *play(void *chosen) {
    const struct scene *scene = chosen;
    for (long fault = 0; fault < faults; fault++) {
        if (fault % PAGES == 0) madvise(pages, PAGES * PAGE, MADV_DONTNEED);
        (fault % 2 ? scene->odd : scene->even)(pages + fault % PAGES * PAGE);
    }
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) errx(2, "bad arguments");
    faults = atol(argv[2]);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if (mmap(pages, PAGES * PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) != pages) err(1, "mmap");
    signal(SIGUSR1, handler);
    for (size_t index = 0; index < sizeof scenes / sizeof *scenes; index++) {
        if (strcmp(argv[1], scenes[index].name)) continue;
        if (strcmp(argv[1], "thread")) return play((void *)&scenes[index]) != NULL;
        pthread_t thread;
        return pthread_create(&thread, NULL, play, (void *)&scenes[index]) ||
               pthread_join(thread, NULL);
    }
    errx(2, "no such scene");
}
