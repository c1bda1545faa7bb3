// Prints which of the given eBPF programs are loaded.
//
// usage: bpf_programs ID...
#include <linux/bpf.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv) {
    for (int index = 1; index < argc; index++) {
        // Asking for the next id, unlike opening a program, takes no reference that keeps it alive.
        unsigned id = atol(argv[index]);
        static union bpf_attr query;
        query.start_id = id - 1;
        if (syscall(SYS_bpf, BPF_PROG_GET_NEXT_ID, &query, sizeof query) == 0 && query.next_id == id)
            printf("%u\n", id);
    }
}
