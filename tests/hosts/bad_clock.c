/* A library to preload. Once the file that $BAD_CLOCK names exists, it gives an impossible monotonic time
 * to the agent's control thread, or to its other threads if $BAD_CLOCK_HELPERS is set. Rust panics on that. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    static _Atomic long control_thread;
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    if (clock == CLOCK_MONOTONIC && !strcmp(name, "perftap-agent")) {
        long thread = syscall(SYS_gettid);
        if (!control_thread) control_thread = thread;
        if ((thread != control_thread) == (getenv("BAD_CLOCK_HELPERS") != NULL) && !access(getenv("BAD_CLOCK"), F_OK)) {
            *time = (struct timespec){-1, 2000000000};
            return 0;
        }
    }
    return syscall(SYS_clock_gettime, clock, time);
}
