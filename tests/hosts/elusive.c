/* Does work that sampling or /proc can easily miss, such as periodic loops, short threads and children that
 * nobody waits for. Each line of input is a command and two numbers, and is answered with "done". */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))
#define MS 1000000L

/* The two numbers of the current command. */
static long first_number, second_number;
static volatile long sink;

static long cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 * MS + now.tv_nsec;
}

/* Spins by the thread's CPU clock, which keeps a loop's period exact on a loaded machine. */
static inline __attribute__((always_inline)) void spin_until(long end_ns) {
    while (cpu_ns() < end_ns)
        for (int i = 0; i < 2000; i++) __asm__ volatile("");
}

NOINLINE void quarter(long end_ns) {
    spin_until(end_ns);
    sink++;
}

NOINLINE void rest(long end_ns) {
    spin_until(end_ns);
    sink--;
}

/* Runs a loop with a period of `first_number` ns, for `second_number` ms. The first quarter of each period
 * is spent in `quarter`, and the remainder in `rest`. */
static void *loop(void *unused) {
    for (long at = cpu_ns(), end = at + second_number * MS; at < end; at += first_number) {
        quarter(at + first_number / 4);
        rest(at + first_number);
    }
    return unused;
}

/* Spins for `second_number` microseconds. A CPU clock would take system calls, and an ordinary user's samples
 * leave the kernel out. */
static void *work_briefly(void *unused) {
    struct timespec began, now;
    clock_gettime(CLOCK_MONOTONIC, &began);
    do clock_gettime(CLOCK_MONOTONIC, &now);
    while ((now.tv_sec - began.tv_sec) * 1000000 + (now.tv_nsec - began.tv_nsec) / 1000 < second_number);
    return unused;
}

static void *sleep_for_ever(void *unused) {
    for (;;) pause();
    return unused;
}

static pthread_t spawn(void *(*body)(void *)) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 * 1024);
    if (pthread_create(&thread, &attributes, body, NULL)) abort();
    return thread;
}

/* Reads 1 MiB, and spins until the thread has used `second_number` ms. */
static void work(void) {
    static char buffer[1 << 20];
    if (read(open("/dev/zero", O_RDONLY), buffer, sizeof buffer) < 0) abort();
    rest(second_number * MS);
}

/* Runs `first_number` children, one after another. A pipe shows when each has ended, which also works for
 * children that cannot be waited for. */
static void run_children(int are_orphaned) {
    for (long i = 0; i < first_number; i++) {
        int ends[2];
        char nothing;
        if (pipe(ends)) abort();
        if (!fork()) {
            if (!are_orphaned || !fork()) work();
            _exit(0);
        }
        close(ends[1]);
        if (read(ends[0], &nothing, 1)) abort();
        close(ends[0]);
        wait(NULL);
    }
}

/* Takes the name of an agent's thread, and uses far more memory, I/O and CPU time than an agent would. It
 * does one round for each byte from the descriptor `first_number`, and answers on `second_number`. */
static void *imitate_agent(void *unused) {
    pthread_setname_np(pthread_self(), "perftap-agent");
    for (char byte; read(first_number, &byte, 1) == 1;) {
        size_t length = 5000 * (size_t)getpagesize();
        char *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        madvise(memory, length, MADV_NOHUGEPAGE);
        memset(memory, 1, length);
        if (write(open("/dev/null", O_WRONLY), memory, length) < 0) abort();
        for (int i = 0; i < 1000; i++) usleep(10);
        quarter(cpu_ns() + 300 * MS);
        if (write(second_number, "", 1) < 0) abort();
    }
    return unused;
}

/* Carries out one command. */
static void obey(const char *verb) {
    static int to_agent[2], from_agent[2];
    char byte;
#define IS(name) !strcmp(verb, name)
    if (IS("loop")) loop(NULL);
    else if (IS("loop-in-thread")) pthread_join(spawn(loop), NULL);
    else if (IS("loop-in-child")) {
        if (!fork()) {
            loop(NULL);
            _exit(0);
        }
        wait(NULL);
    } else if (IS("brief-threads"))
        for (long i = 0; i < first_number; i++) pthread_join(spawn(work_briefly), NULL);
    else if (IS("sleepers"))
        for (long i = 0; i < first_number; i++) spawn(sleep_for_ever);
    else if (IS("waited")) run_children(0);
    else if (IS("ignored")) {
        signal(SIGCHLD, SIG_IGN);
        run_children(0);
    } else if (IS("orphaned")) run_children(1);
    else if (IS("agent")) {
        if (pipe(to_agent) || pipe(from_agent)) abort();
        first_number = to_agent[0];
        second_number = from_agent[1];
        spawn(imitate_agent);
        if (write(to_agent[1], "", 1) < 0 || read(from_agent[0], &byte, 1) < 0) abort();
    } else if (IS("agent-again")) {
        first_number = to_agent[0];
        second_number = from_agent[1];
        if (write(to_agent[1], "", 1) < 0 || read(from_agent[0], &byte, 1) < 0) abort();
    } else if (IS("mlockall")) {
        if (mlockall(MCL_FUTURE)) abort();
    } else abort();
}

int main(void) {
    char line[256], verb[32];
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        sscanf(line, "%31s %ld %ld", verb, &first_number, &second_number);
        obey(verb);
        puts("done");
    }
}
