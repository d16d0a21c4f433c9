/* Runs a command under a seccomp filter, to imitate a container or an old kernel.
 *
 *   confine CALL=ERRNO... -- CMD...
 *
 * Each CALL fails with its ERRNO. An ERRNO of 0 kills the process instead, as systemd's filters do. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static unsigned number_of(const char *call) {
    if (!strcmp(call, "perf_event_open")) return SYS_perf_event_open;
    if (!strcmp(call, "close_range")) return SYS_close_range;
    if (!strcmp(call, "pidfd_open")) return SYS_pidfd_open;
    if (!strcmp(call, "process_vm_readv")) return SYS_process_vm_readv;
    if (!strcmp(call, "sched_setaffinity")) return SYS_sched_setaffinity;
    if (!strcmp(call, "unshare")) return SYS_unshare;
    abort();
}

int main(int count, char **arguments) {
    struct sock_filter rules[32] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    struct sock_fprog filter = {1, rules};
    for (arguments++; --count && strcmp(*arguments, "--"); arguments++) {
        unsigned call = number_of(strtok(*arguments, "=")), error = atoi(strtok(NULL, ""));
        rules[filter.len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1);
        rules[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET, error ? SECCOMP_RET_ERRNO | error
                                                                          : SECCOMP_RET_KILL_PROCESS);
    }
    rules[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        return 125;
    execvp(arguments[1], arguments + 1);
    return 127;
}
