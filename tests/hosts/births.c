/* A job whose threads and processes do their first work at once, before an agent can have found them.
 *
 * Each line of input is a command with an argument, and is answered with "done". */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))
#define MAX_THREADS 256

static volatile long sink;
static long switches;
static int finished[2];
static pthread_barrier_t all_ready;

static long cpu_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

NOINLINE void work(long ms) {
    for (long end = cpu_ms() + ms; cpu_ms() < end;)
        for (int i = 0; i < 100000; i++) sink++;
}

static pthread_t spawn(void *(*body)(void *), void *argument) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, body, argument)) abort();
    return thread;
}

static void run_team(void *(*body)(void *), long count) {
    pthread_t threads[MAX_THREADS];
    pthread_barrier_init(&all_ready, NULL, count);
    for (long i = 0; i < count; i++) threads[i] = spawn(body, (void *)i);
    for (long i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

static long own_switches(void) {
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw + usage.ru_nivcsw;
}

/* The threads take turns, as if each had a CPU. Otherwise they would leave the agent next to no time. */
static void work_in_turn(long ms) {
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    work(ms);
    pthread_mutex_unlock(&turn);
}

static void *named_worker(void *number) {
    char name[16];
    snprintf(name, sizeof name, "team-%d", (unsigned char)(long)number);
    pthread_setname_np(pthread_self(), name);
    work_in_turn(3);
    pthread_barrier_wait(&all_ready);
    work_in_turn(10);
    return NULL;
}

/* Sleeps 500 times, and adds its switches, as the kernel has counted them, to `switches`. */
static void *napper(void *unused) {
    for (int i = 0; i < 500; i++) usleep(1000);
    __atomic_add_fetch(&switches, own_switches(), __ATOMIC_RELAXED);
    return unused;
}

static void *run_plugin(void *path) {
    void *library = dlopen(path, RTLD_NOW);
    if (!library) abort();
    for (long end = cpu_ms() + 400; cpu_ms() < end;) ((void (*)(long))dlsym(library, "entry"))(2000000);
    return NULL;
}

static void report_finished(void) {
    if (write(finished[1], "", 1) < 0) abort();
}

static void wait_until_finished(void) {
    char byte;
    if (read(finished[0], &byte, 1) < 0) abort();
}

/* Each thread of the chain starts the next and ends. Only the last one works. */
static void *chain(void *left) {
    if (left) pthread_detach(spawn(chain, (char *)left - 1));
    else {
        work(400);
        report_finished();
    }
    return NULL;
}

/* Runs this program again, to work and then to write a line. */
static void *exec_worker(void *unused) {
    execl("/proc/self/exe", "births", "work", NULL);
    abort();
    return unused;
}

static void *exec_worker_later(void *unused) {
    work(100);
    return exec_worker(unused);
}

static void *do_nothing(void *unused) { return unused; }

/* Has the kernel kill the process if any of its threads calls perf_event_open. */
static void forbid_perf(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program))
        abort();
}

static void obey(const char *verb, char *text) {
    long number = atol(text);
#define IS(name) !strcmp(verb, name)
    if (IS("team")) run_team(named_worker, number);
    else if (IS("forbid-perf")) forbid_perf();
    else if (IS("nap")) {
        long before = own_switches();
        switches = 0;
        run_team(napper, number);
        printf("%ld\n", switches + own_switches() - before);
    } else if (IS("plugin")) pthread_join(spawn(run_plugin, text), NULL);
    else if (IS("chain")) {
        chain((void *)number);
        wait_until_finished();
    } else if (IS("brief"))
        while (number--) pthread_join(spawn(do_nothing, NULL), NULL);
    else if (IS("daemon") || IS("exec-in-thread")) {
        if (!fork()) {
            dup2(finished[1], STDOUT_FILENO);
            if (IS("exec-in-thread")) pthread_join(spawn(exec_worker_later, NULL), NULL);
            if (!fork()) exec_worker(NULL);
            _exit(0);
        }
        wait_until_finished();
        wait(NULL);
    } else abort();
}

int main(int count, char **arguments) {
    char line[1024];
    if (count > 1 && !strcmp(arguments[1], "work")) {
        work(400);
        return putchar('\n') == EOF;
    }
    if (pipe(finished)) abort();
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        char *verb = strtok(line, " \n"), *text = strtok(NULL, "\n");
        obey(verb, text ? text : "");
        puts("done");
    }
}
