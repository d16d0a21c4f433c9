/* Blocks its threads in known places. It says "ready", and then "done" after each command:
 *
 *   block       starts a thread for each kind of wait and of frame, which is named after its function
 *   deadlock    starts two threads that each wait for the other's mutex
 *   pool N      starts N threads that wait for work
 *   late N      starts N more such threads, whose stacks have one more frame
 *   spin        starts a thread that never blocks
 *   hide        makes the process not dumpable
 *   naps N US   sleeps N times each in long_nap and short_nap, for 3 * US and for US microseconds
 *   napped      prints the nanoseconds that long_nap has taken in the latest naps
 *   relay N     passes a byte N times to and from a thread on the same CPU, with some work before each pass */
#define _GNU_SOURCE
#include <alloca.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))
/* Code after a call keeps it from becoming a jump, so that its caller stays on the stack. */
#define KEEP(value) __asm__ volatile("" : : "r"(value) : "memory")

static int silent[2], forth[2], back[2];
static pthread_mutex_t accounts = PTHREAD_MUTEX_INITIALIZER, journal = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both_hold_one;

static pthread_t start(void *(*function)(void *), const char *name) {
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 256 << 10);
    if (pthread_create(&thread, &attributes, function, NULL)) abort();
    pthread_setname_np(thread, name);
    return thread;
}

NOINLINE void *in_read(void *unused) {
    char secret[64];
    snprintf(secret, sizeof secret, "hunter%d", 2);
    KEEP(read(silent[0], secret, sizeof secret));
    return unused;
}

NOINLINE void *in_poll(void *unused) {
    KEEP(poll(&(struct pollfd){silent[0], POLLIN, 0}, 1, -1));
    return unused;
}

NOINLINE void *in_sleep(void *unused) {
    KEEP(sleep(100000));
    return unused;
}

NOINLINE void *in_semaphore(void *unused) {
    sem_t semaphore;
    sem_init(&semaphore, 0, 0);
    KEEP(sem_wait(&semaphore));
    return unused;
}

NOINLINE void *in_accept(void *unused) {
    struct sockaddr_un address = {AF_UNIX, "stuck.sock"};
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) abort();
    KEEP(accept(listener, NULL, NULL));
    return unused;
}

NOINLINE void *in_waitpid(void *unused) {
    pid_t child = fork();
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execl("/bin/sleep", "sleep", "100000", (char *)NULL);
        abort();
    }
    KEEP(waitpid(child, NULL, 0));
    return unused;
}

NOINLINE void *in_join(void *unused) {
    KEEP(pthread_join(start(in_sleep, "in_sleep"), NULL));
    return unused;
}

NOINLINE void descend(int depth) {
    if (depth) descend(depth - 1);
    KEEP(depth);
}

/* Its buffer lies over the frames of calls that have returned, and so holds their return addresses. */
NOINLINE void over_stale_frames(size_t size) {
    char *buffer = alloca(size);
    KEEP(read(silent[0], buffer, 1));
}

NOINLINE void *with_alloca(void *unused) {
    volatile size_t size = 1000;
    descend(100);
    over_stale_frames(size);
    KEEP(size);
    return unused;
}

NOINLINE void *with_alignment(void *unused) {
    _Alignas(256) char buffer[256];
    KEEP(read(silent[0], buffer, 1));
    return unused;
}

NOINLINE void read_at_depth(int depth) {
    char padding[1000];
    if (depth) read_at_depth(depth - 1);
    else KEEP(read(silent[0], padding, 1));
    KEEP(padding);
}

NOINLINE void *with_depth(void *unused) {
    read_at_depth(100);
    KEEP(unused);
    return unused;
}

NOINLINE void *transfer(void *unused) {
    pthread_mutex_lock(&accounts);
    pthread_barrier_wait(&both_hold_one);
    pthread_mutex_lock(&journal); /* transfer waits */
    KEEP(unused);
    return unused;
}

NOINLINE void *audit(void *unused) {
    pthread_mutex_lock(&journal);
    pthread_barrier_wait(&both_hold_one);
    pthread_mutex_lock(&accounts); /* audit waits */
    KEEP(unused);
    return unused;
}

NOINLINE void *take_task(void *unused) {
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t has_task = PTHREAD_COND_INITIALIZER;
    pthread_mutex_lock(&mutex);
    KEEP(pthread_cond_wait(&has_task, &mutex));
    return unused;
}

NOINLINE void *spin(void *unused) {
    for (;;) KEEP(unused);
    return unused;
}

NOINLINE void *join_pool(void *unused) {
    KEEP(take_task(unused));
    return unused;
}

NOINLINE void long_nap(long microseconds) { KEEP(usleep(3 * microseconds)); }

NOINLINE void short_nap(long microseconds) { KEEP(usleep(microseconds)); }

NOINLINE int pass_on(int from, int to) {
    char byte;
    unsigned long value = 1;
    if (read(from, &byte, 1) != 1) return 0;
    for (int round = 0; round < 13000; round++) value = value * value + 1;
    KEEP(value);
    return write(to, &byte, 1) == 1;
}

NOINLINE void *answer(void *unused) {
    while (pass_on(forth[0], back[1])) {}
    return unused;
}

static long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int main(void) {
    char line[100];
    long count, microseconds, napped_ns = 0;
    int has_partner = 0;
    if (pipe(silent) || pipe(forth) || pipe(back) || write(back[1], "", 1) != 1) abort();
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (puts("ready"); fgets(line, sizeof line, stdin); puts("done")) {
        if (!strcmp(line, "block\n")) {
            start(in_waitpid, "in_waitpid");
            start(in_read, "in_read");
            start(in_poll, "in_poll");
            start(in_semaphore, "in_semaphore");
            start(in_accept, "in_accept");
            start(in_join, "in_join");
            start(with_alloca, "with_alloca");
            start(with_alignment, "with_alignment");
            start(with_depth, "with_depth");
        } else if (!strcmp(line, "deadlock\n")) {
            pthread_barrier_init(&both_hold_one, NULL, 2);
            start(transfer, "transfer");
            start(audit, "audit");
        } else if (sscanf(line, "pool %ld", &count) == 1) {
            while (count--) start(take_task, "pool");
        } else if (sscanf(line, "late %ld", &count) == 1) {
            while (count--) start(join_pool, "pool");
        } else if (!strcmp(line, "spin\n")) {
            start(spin, "spin");
        } else if (!strcmp(line, "hide\n")) {
            prctl(PR_SET_DUMPABLE, 0);
        } else if (sscanf(line, "naps %ld %ld", &count, &microseconds) == 2) {
            napped_ns = 0;
            while (count--) {
                long start_ns = now_ns();
                long_nap(microseconds);
                napped_ns += now_ns() - start_ns;
                short_nap(microseconds);
            }
        } else if (!strcmp(line, "napped\n")) {
            printf("%ld\n", napped_ns);
        } else if (sscanf(line, "relay %ld", &count) == 1) {
            if (!has_partner++) {
                cpu_set_t one = {0};
                CPU_SET(sched_getcpu(), &one);
                sched_setaffinity(0, sizeof one, &one);
                start(answer, "answer");
            }
            while (count--) pass_on(back[0], forth[1]);
        } else {
            abort();
        }
    }
}
