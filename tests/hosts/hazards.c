/* Does one thing that could go wrong when an agent is in the process, and prints everything that it can
 * observe. Its argument chooses the thing. The tests compare its output with and without an agent.
 *
 * At the end it creates "waiting" in its first working directory, and exits once the test has created
 * "go". */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static char waiting_path[4200], go_path[4200];

/* Sleeps, so that windows have time to open and close. It prints a line if the sleep is interrupted. */
static void sleep_ms(int ms) {
    if (poll(NULL, 0, ms)) printf("interrupted: %s\n", strerror(errno));
}

/* Tells the test that the work is done, and waits for its permission to continue. */
static void wait_for_test(void) {
    fflush(stdout);
    mkdir(waiting_path, 0777);
    while (access(go_path, F_OK)) sleep_ms(5);
}

/* Prints the signal dispositions, resource limits, umask, children and descriptors. */
static void print_process_state(void) {
    sigset_t mask;
    sigprocmask(SIG_SETMASK, NULL, &mask);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        putchar(action.sa_handler == SIG_IGN ? 'i'
                : action.sa_handler          ? 'h'
                : sigismember(&mask, number) ? 'b'
                                             : '.');
    }
    for (int resource = 0; resource < RLIM_NLIMITS; resource++) {
        struct rlimit limit;
        getrlimit(resource, &limit);
        printf(" %ld/%ld", (long)limit.rlim_cur, (long)limit.rlim_max);
    }
    printf("\numask %o, children %d, descriptors", umask(022), waitpid(-1, NULL, WNOHANG));
    for (int fd = 0; fd < 1024; fd++)
        if (fcntl(fd, F_GETFD) >= 0) printf(" %d", fd);
    puts("");
}

static void fork_many(int count) {
    long sum = 0;
    fflush(stdout);
    for (int i = 0, status; i < count; i++) {
        if (!fork()) {
            free(malloc(100));
            (i % 2 ? exit : _exit)(i % 7);
        }
        wait(&status);
        sum += WEXITSTATUS(status);
    }
    printf("%ld\n", sum);
}

/* This is null before glibc 2.34, which added the function. */
__attribute__((weak)) int execveat(int, const char *, char *const[], char *const[], int);

/* Executes this program again and again, with each function of the exec family in turn. */
static void exec_repeatedly(char **arguments) {
    int remaining = arguments[2] ? atoi(arguments[2]) : 24;
    char next[16], *self = arguments[0], *list[] = {self, "execs", next, "a", "b", "c", "d", NULL};
    snprintf(next, sizeof next, "%d", remaining - 1);
    for (char **argument = arguments + 2; *argument; argument++) printf("%s ", *argument);
    /* A failing exec comes only every other time, because it also prepares the agent for the next exec. */
    if (remaining % 2 == 0 && execl("/no/such/program", "x", NULL)) printf("%s\n", strerror(errno));
    fflush(stdout);
    sleep_ms(10);
    if (remaining) switch (remaining % 9) {
        case 0:
            execl(self, self, "execs", next, "a", "b", "c", "d", NULL);
            break;
        case 1:
            execle(self, self, "execs", next, "a", "b", "c", "d", NULL, environ);
            break;
        case 2:
            execlp(self, self, "execs", next, NULL);
            break;
        case 3:
            execv(self, list);
            break;
        case 4:
            execvp(self, list);
            break;
        case 5:
            execve(self, list, environ);
            break;
        case 6:
            execvpe(self, list, environ);
            break;
        case 7:
            if (execveat) execveat(AT_FDCWD, self, list, environ, 0); /* fall through */
        default:
            fexecve(open(self, O_RDONLY | O_CLOEXEC), list, environ);
        }
}

static void close_everything(void) {
    for (int round = 0; round < 30; round++) {
        for (int fd = 3; fd < 1024; fd++) round % 2 ? close(fd) : dup2(1, fd % 64 + 3);
        sleep_ms(10);
    }
}

static void use_up_descriptors(void) {
    struct rlimit few = {64, 64};
    int opened = 0;
    setrlimit(RLIMIT_NOFILE, &few);
    while (open("/dev/null", O_RDONLY) >= 0) {
        opened++;
        sleep_ms(3);
    }
    printf("%d opened\n", opened);
}

static void close_stdio(void) {
    int out = dup(1);
    close(0);
    close(1);
    close(2);
    sleep_ms(200);
    int first = open("/dev/null", O_RDONLY);
    dup2(out, 1);
    printf("next descriptor %d\n", first);
}

static void wait_for_signals(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    sigaddset(&set, SIGUSR1);
    sigprocmask(SIG_BLOCK, &set, NULL);
    for (int i = 0, number; i < 60; i++) {
        kill(getpid(), i % 2 ? SIGTERM : SIGUSR1);
        sleep_ms(3);
        sigwait(&set, &number);
        printf("%d ", number);
    }
}

static void sleep_in_epoll(void) {
    struct epoll_event event;
    for (int i = 0, set = epoll_create1(0); i < 30; i++) printf("%d ", epoll_wait(set, &event, 1, 10));
}

static void *outlive_main(void *unused) {
    wait_for_test();
    puts("flushed by the last thread's exit");
    return unused;
}

static void exit_now(int number) { _exit(number); }

static void exit_from_a_handler(void) {
    signal(SIGALRM, exit_now);
    wait_for_test();
    ualarm(20000, 0);
    for (;;) free(realloc(malloc(5000), 50000));
}

int capset(cap_user_header_t header, const struct __user_cap_data_struct *data);

/* The kernel refuses an unknown version, and writes its own into the header. If the agent repeated the call
 * with that header, it would wrongly succeed. */
static void capset_of_unknown_version(void) {
    struct __user_cap_header_struct header = {1, 0};
    struct __user_cap_data_struct none[2] = {0};
    int outcome = capset(&header, none);
    printf("%d %s\n", outcome, strerror(errno));
}

/* After the raw system call only this thread lacks CAP_SETGID, so `setgid` would fail here but succeed in the
 * agent's thread. */
static void setgid_without_capabilities(void) {
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[2] = {0};
    printf("%ld", syscall(SYS_capset, &header, none));
    printf(" %d\n", setgid(65534));
}

static void lock_memory(void) {
    sleep_ms(100);
    printf("%d\n", mlockall(MCL_CURRENT | MCL_FUTURE));
    sleep_ms(200);
    printf("%d\n",
           mmap(NULL, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

static void use_up_address_space(void) {
    struct rlimit little = {200 << 20, 200 << 20};
    setrlimit(RLIMIT_AS, &little);
    for (int round = 0; round < 60; round++) {
        for (size_t size = 1 << 26; size >= 4096; size /= 2) {
            while (mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) {}
        }
        for (volatile int spin = 0; spin < 1000000; spin++) {}
        sleep_ms(5);
    }
}

/* Ends with the given system call under strict seccomp, which allows `exit` but kills the thread for
 * `exit_group`. */
static void end_under_seccomp(long call) {
    wait_for_test();
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT);
    syscall(call, 7);
}

/* Leaves a child behind, and ends under a filter that kills the process if any thread starts another. */
static void end_without_clone(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone3, 1, 0),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (!fork()) return;
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    exit(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter) ? 2 : 7);
}

static void *exit_after_main(void *unused) {
    sleep_ms(1500);
    syscall(SYS_exit, 5);
    return unused;
}

int main(int count, char **arguments) {
    char here[4096];
    pthread_t thread;
    if (count < 2 || !getcwd(here, sizeof here)) return 2;
    snprintf(waiting_path, sizeof waiting_path, "%s/waiting", here);
    snprintf(go_path, sizeof go_path, "%s/go", here);
    printf("errno %d\n", errno);
    fflush(stdout);
#define IS(name) !strcmp(arguments[1], name)
    if (IS("nothing")) sleep_ms(100);
    else if (IS("forks")) fork_many(arguments[2] ? atoi(arguments[2]) : 3000);
    else if (IS("execs")) exec_repeatedly(arguments);
    else if (IS("close-everything")) close_everything();
    else if (IS("use-up-descriptors")) use_up_descriptors();
    else if (IS("close-stdio")) close_stdio();
    else if (IS("sigwait")) wait_for_signals();
    else if (IS("epoll")) sleep_in_epoll();
    else if (IS("daemon")) printf("%d %s\n", daemon(0, 1), getcwd(here, sizeof here) ? "" : "no directory");
    else if (IS("double-fork")) {
        if (fork()) _exit(0);
        setsid();
        if (fork()) _exit(0);
    } else if (IS("pthread-exit")) {
        sleep_ms(100);
        pthread_create(&thread, NULL, outlive_main, NULL);
        pthread_exit(NULL);
    } else if (IS("exit-from-a-handler")) exit_from_a_handler();
    else if (IS("crash")) {
        wait_for_test();
        raise(SIGSEGV);
    } else if (IS("chdir")) {
        sleep_ms(50);
        printf("%d %d\n", chdir("/"), umask(0777));
        sleep_ms(100);
    } else if (IS("setuid")) {
        sleep_ms(50);
        printf("%d", setgid(65534));
        printf(" %d\n", setuid(65534));
        sleep_ms(100);
    } else if (IS("unshare")) {
        sleep_ms(50);
        printf("%d\n", unshare(CLONE_NEWUSER));
        sleep_ms(100);
    } else if (IS("capset")) capset_of_unknown_version();
    else if (IS("raw-capset")) setgid_without_capabilities();
    else if (IS("mlockall")) lock_memory();
    else if (IS("use-up-address-space")) use_up_address_space();
    else if (IS("end-without-clone")) end_without_clone();
    else if (IS("raw-exit")) end_under_seccomp(SYS_exit);
    else if (IS("killed-by-seccomp")) end_under_seccomp(SYS_exit_group);
    else if (IS("raw-exit-of-main-first")) {
        wait_for_test();
        pthread_create(&thread, NULL, exit_after_main, NULL);
        syscall(SYS_exit, 7);
    } else return 2;
    print_process_state();
    wait_for_test();
    return 7;
}
