// Runs a command, and writes two CPU times to FILE, in milliseconds: that of the command itself,
// and that of its children.
//
// usage: stopwatch FILE COMMAND...
#include <err.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double milliseconds(struct timeval time) { return time.tv_sec * 1e3 + time.tv_usec / 1e3; }

int main(int argc, char **argv) {
    if (argc < 3) errx(2, "bad arguments");
    pid_t pid = fork();
    if (pid < 0) err(1, "fork");
    if (pid == 0) {
        execvp(argv[2], argv + 2);
        err(127, "%s", argv[2]);
    }
    // Wait without reaping: a process's CPU clock can be read only until it is reaped.
    siginfo_t exited;
    clockid_t clock;
    struct timespec own;
    if (waitid(P_PID, pid, &exited, WEXITED | WNOWAIT) || clock_getcpuclockid(pid, &clock) ||
        clock_gettime(clock, &own))
        err(1, "cannot read the command's clock");
    int status;
    struct rusage all;
    if (wait4(pid, &status, 0, &all) < 0) err(1, "wait4");
    FILE *file = fopen(argv[1], "w");
    if (!file) err(1, "%s", argv[1]);
    double own_ms = own.tv_sec * 1e3 + own.tv_nsec / 1e6;
    double all_ms = milliseconds(all.ru_utime) + milliseconds(all.ru_stime);
    fprintf(file, "%.3f %.3f\n", own_ms, all_ms - own_ms);
    return fclose(file) || status != 0;
}
