/* The job that most tests measure. It does known amounts of work on request.
 *
 * Each line of input is a command with an optional argument, and is answered with "done". The command
 * "address" is instead answered with the address of `watched`, for a breakpoint event. Tests look for the
 * names of several of these functions in their samples. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))
#define MAX_THREADS 2000

static volatile long watched, sink;
/* The argument of the current command, for the threads and the signal handler. */
static long command_number;
static sem_t requested, finished;
static int waiting_threads, to_child[2], from_child[2];

/* Causes exactly one page fault for each page. */
NOINLINE void touch(long pages) {
    size_t page = getpagesize(), length = pages * page;
    volatile char *memory = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise((void *)memory, length, MADV_NOHUGEPAGE);
    for (size_t at = 0; at < length; at += page) memory[at] = 1;
    munmap((void *)memory, length);
}

static void *touch_once(void *unused) {
    touch(command_number);
    return unused;
}

static void *touch_on_request(void *unused) {
    for (;;) {
        sem_wait(&requested);
        touch(command_number);
        sem_post(&finished);
    }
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

/* Forks a child that touches pages on request, so that a later window has a process that existed before
 * it. */
static void start_waiting_child(void) {
    if (pipe(to_child) || pipe(from_child)) abort();
    if (fork()) return;
    close(to_child[1]);
    for (long pages; read(to_child[0], &pages, sizeof pages) > 0;) {
        touch(pages);
        if (write(from_child[1], "", 1) < 0) break;
    }
    _exit(0);
}

static void touch_in_waiting_threads(void) {
    for (int i = 0; i < waiting_threads; i++) sem_post(&requested);
    for (int i = 0; i < waiting_threads; i++) sem_wait(&finished);
}

/* Touches `command_number` pages in each waiting thread, four new threads, the waiting child and a new
 * child. */
static void touch_everywhere(void) {
    pthread_t threads[4];
    char answer;
    touch_in_waiting_threads();
    for (int i = 0; i < 4; i++) threads[i] = spawn(touch_once);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    if (write(to_child[1], &command_number, sizeof command_number) < 0 || read(from_child[0], &answer, 1) < 0)
        abort();
    pid_t child = fork();
    if (!child) {
        touch(command_number);
        _exit(0);
    }
    waitpid(child, NULL, 0);
}

static inline __attribute__((always_inline)) void inlined_loop(long rounds) {
    unsigned long state = 1;
    /* The loop is on one line, because a test expects its samples on that line. */
    for (long i = 0; i < rounds; i++) { state = state * 6364136223846793005UL + 1; __asm__ volatile("" : "+r"(state)); }
}

static long cpu_ms(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

#define FOR_MS(ms) for (long end = cpu_ms() + (ms); cpu_ms() < end;)

NOINLINE void heavy(long rounds) {
    inlined_loop(3 * rounds);
    sink++;
}

NOINLINE void light(long rounds) {
    inlined_loop(rounds);
    sink++;
}

/* Divides `ms` of CPU time 3:1 between `heavy` and `light`. The rounds have random lengths, so that samples
 * cannot fall in step with them. */
NOINLINE void split(long ms) {
    FOR_MS(ms) {
        long rounds = 2000000 + random() % 2000000;
        heavy(rounds);
        light(rounds);
    }
}

/* Divides `ms` of CPU time 1:3 between `heavy` and `light`. */
NOINLINE void tilt(long ms) {
    FOR_MS(ms) {
        long rounds = 700000 + random() % 700000;
        heavy(rounds);
        light(9 * rounds);
    }
}

NOINLINE void on_signal(int number) {
    split(command_number);
    sink += number;
}

/* Works for 300 ms below about `kib` KiB of stack. */
NOINLINE void descend(long kib) {
    volatile char frame[1024];
    frame[0] = 1;
    if (kib) descend(kib - 1);
    else split(300);
    sink += frame[0];
}

/* Makes stacks that hardly ever repeat. Each bit of `path` chooses one of two functions for one level. */
NOINLINE void wander(long path, int depth);

NOINLINE void left(long path, int depth) {
    wander(path, depth);
    sink++;
}

NOINLINE void right(long path, int depth) {
    wander(path, depth);
    sink--;
}

NOINLINE void wander(long path, int depth) {
    if (depth) (path & 1 ? left : right)(path >> 1, depth - 1);
    else inlined_loop(20000);
}

static void *wander_for_ever(void *unused) {
    for (;;) wander(random(), 24);
    return unused;
}

static void *spin_for_ever(void *unused) {
    for (;;) split(1000);
    return unused;
}

static void *do_nothing(void *unused) { return unused; }

static void *churn_for_ever(void *unused) {
    for (;;) {
        pthread_join(spawn(do_nothing), NULL);
        usleep(100);
    }
    return unused;
}

static void *library;

/* Carries out one command. */
static void obey(const char *verb, const char *text) {
    static char buffer[1 << 20];
    long number = command_number = atol(text);
#define IS(name) !strcmp(verb, name)
    if (IS("child")) start_waiting_child();
    else if (IS("threads"))
        for (int i = 0; i < number && waiting_threads < MAX_THREADS; i++, waiting_threads++)
            spawn(touch_on_request);
    else if (IS("touch")) touch(number);
    else if (IS("touch-threads")) touch_in_waiting_threads();
    else if (IS("touch-everywhere")) touch_everywhere();
    else if (IS("reap-child")) {
        close(to_child[1]);
        wait(NULL);
    } else if (IS("poke"))
        for (long i = 0; i < number; i++) watched = i;
    else if (IS("getppid"))
        while (number--) sink += getppid();
    else if (IS("nap"))
        for (long i = 0; i < number; i++) usleep(100);
    else if (IS("sleep")) usleep(1000 * number);
    else if (IS("hop"))
        for (long i = 0; i < number; i++) {
            /* Forbidding the current CPU forces a migration. */
            static cpu_set_t allowed;
            cpu_set_t others;
            if (!i) sched_getaffinity(0, sizeof allowed, &allowed);
            others = allowed;
            CPU_CLR(sched_getcpu(), &others);
            sched_setaffinity(0, sizeof others, &others);
        }
    else if (IS("write")) {
        int null = open("/dev/null", O_WRONLY);
        while (number--) sink += write(null, buffer, sizeof buffer);
        close(null);
    } else if (IS("split")) split(number);
    else if (IS("tilt")) tilt(number);
    else if (IS("name")) pthread_setname_np(pthread_self(), text);
    else if (IS("signal")) {
        signal(SIGUSR1, on_signal);
        raise(SIGUSR1);
    } else if (IS("descend")) descend(number);
    else if (IS("spin"))
        while (number--) spawn(spin_for_ever);
    else if (IS("wander"))
        while (number--) spawn(wander_for_ever);
    else if (IS("churn")) spawn(churn_for_ever);
    else if (IS("load")) {
        if (!(library = dlopen(text, RTLD_NOW))) abort();
    } else if (IS("call"))
        FOR_MS(number) ((void (*)(long))dlsym(library, "entry"))(2000000);
    else if (IS("unload")) dlclose(library);
    else if (IS("system")) sink += system(text);
    else if (IS("exec")) {
        execl(text, text, NULL);
        puts("failed");
    } else if (IS("exit")) exit(number);
    else if (IS("_exit")) _exit(number);
    else abort();
}

int main(void) {
    char line[1024];
    sem_init(&requested, 0, 0);
    sem_init(&finished, 0, 0);
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        char *verb = strtok(line, " \n"), *text = strtok(NULL, "\n");
        if (!strcmp(verb, "address")) {
            printf("%p\n", (void *)&watched);
            continue;
        }
        obey(verb, text ? text : "");
        puts("done");
    }
}
