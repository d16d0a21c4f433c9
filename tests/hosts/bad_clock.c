/* A preloaded library that makes an agent panic. Once the file that $BAD_CLOCK names exists, it returns an
 * impossible monotonic time, on which Rust's standard library panics. It does so in the agent's control
 * thread or, if $BAD_CLOCK_HELPERS is set, in the agent's other threads. */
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
        /* The control thread is the first of the agent's threads to read the clock. */
        if (!control_thread) control_thread = thread;
        int is_helper = thread != control_thread;
        int targets_helpers = getenv("BAD_CLOCK_HELPERS") != NULL;
        if (is_helper == targets_helpers && !access(getenv("BAD_CLOCK"), F_OK)) {
            *time = (struct timespec){-1, 2000000000};
            return 0;
        }
    }
    return syscall(SYS_clock_gettime, clock, time);
}
