// Stops its parent (recorder), fills the side-band ring and forks, so that the FORK record is lost.
// A second later the child calls getpgrp 1000 times. Until then the child causes no record.
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    sched_setaffinity(0, sizeof one, &one);
    usleep(200000);
    kill(getppid(), SIGSTOP);
    usleep(100000);
    for (int i = 0; i < 5000; i++)
        prctl(PR_SET_NAME, "filler");
    if (fork() == 0) {
        sleep(1);
        pid_t (*volatile call)(void) = getpgrp;
        for (int i = 0; i < 1000; i++)
            call();
        _exit(0);
    }
    kill(getppid(), SIGCONT);
    wait(NULL);
    return 0;
}
