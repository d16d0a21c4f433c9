/* Does known amounts of work in regions. Each line of input is a command, and is answered with "done".
 * The command "address" is instead answered with the address of `watched`, for a breakpoint event. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <perftap.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

#define NOINLINE __attribute__((noinline, noclone))
#define REGION(name, body)                                                                                   \
    do {                                                                                                     \
        perftap_region_begin(name);                                                                          \
        body;                                                                                                \
        perftap_region_end();                                                                                \
    } while (0)

static volatile long watched;

/* Causes one page fault for each page, and one store to `watched` for every five pages. */
static void work(long pages) {
    volatile char *memory =
        mmap(NULL, pages * 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise((void *)memory, pages * 4096, MADV_NOHUGEPAGE);
    for (long page = 0; page < pages; page++) memory[page * 4096] = 1;
    munmap((void *)memory, pages * 4096);
    for (long i = 0; i < pages / 5; i++) watched = i;
}

static void *nest(void *unused) {
    for (int i = 0; i < 3; i++) {
        perftap_region_begin("outer");
        work(1000);
        REGION("inner", work(2000); REGION("leaf", work(500)));
        REGION("inner", work(250); REGION("leaf", work(500)));
        perftap_region_end();
    }
    return unused;
}

static void *leave_open(void *unused) {
    perftap_region_begin("left open");
    work(500);
    return unused;
}

static void recurse(long depth) {
    if (depth) REGION("again", work(5); recurse(depth - 1));
}

static void in_threads(long count, void *(*body)(void *)) {
    pthread_t threads[count];
    for (long i = 0; i < count; i++) CHECK(!pthread_create(&threads[i], NULL, body, NULL));
    for (long i = 0; i < count; i++) pthread_join(threads[i], NULL);
}

static long now_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

NOINLINE void heavy(long rounds) {
    for (long i = 0; i < 3 * rounds; i++) __asm__ volatile("");
}

NOINLINE void light(long rounds) {
    for (long i = 0; i < rounds; i++) __asm__ volatile("nop");
}

/* Divides `ms` of CPU time 3:1 between two regions. The random lengths keep samples from falling in step. */
static void split(long ms) {
    for (long end = now_ns(CLOCK_THREAD_CPUTIME_ID) + ms * 1000000; now_ns(CLOCK_THREAD_CPUTIME_ID) < end;) {
        long rounds = 50000 + random() % 50000;
        REGION("step", REGION("solve", heavy(rounds)); REGION("write", light(rounds)));
    }
}

/* Reuses every descriptor number for a file of its own, and checks that regions neither read nor close that
 * file. */
static void reuse_descriptors(void) {
    syscall(SYS_close_range, 3, ~0U, 0);
    CHECK(open("/proc/self/exe", O_RDONLY) == 3);
    for (int fd = 4; fd < 900; fd++) CHECK(dup(3) == fd);
    REGION("reused", work(500));
    CHECK(lseek(3, 0, SEEK_CUR) == 0);
    for (int fd = 3; fd < 900; fd++) CHECK(close(fd) == 0);
}

/* Checks that null pointers, invalid names and unmatched calls give errors and do no harm. */
static void misuse_api(void) {
    char long_name[5000] = {0};
    perftap_counters *set;
    perftap_region_end();
    perftap_region_leave(12345);
    errno = EDOM;
    REGION(NULL, REGION("\xff\xfe", REGION("", REGION(memset(long_name, 'x', sizeof long_name - 1), ))));
    CHECK(errno == EDOM);
    CHECK(perftap_start(long_name) == PERFTAP_ERROR_ARGUMENT && strstr(perftap_last_error(), "shorten"));
    CHECK(perftap_init("a/b") == PERFTAP_ERROR_ARGUMENT);
    CHECK(perftap_window_open("x", NULL) == PERFTAP_ERROR_ARGUMENT);
    CHECK(perftap_counters_open(NULL, 3, PERFTAP_THIS_THREAD, &set) == PERFTAP_ERROR_ARGUMENT);
    CHECK(perftap_counters_open((const char *[]){NULL, "\xff"}, 2, PERFTAP_THIS_THREAD, &set) ==
          PERFTAP_ERROR_ARGUMENT);
    CHECK(perftap_counters_enable(NULL) < 0 && perftap_counters_disable(NULL, NULL, 1) < 0);
    CHECK(perftap_instructions_start(NULL) < 0 && perftap_instructions_end(NULL, NULL) < 0);
    perftap_counters_close(NULL);
}

/* Checks that nested pairs of enable and disable each give their own exact counts. */
static void check_counters(void) {
    char name[64];
    perftap_counters *set;
    perftap_count inner[2], outer[2];
    sprintf(name, "mem:%p/8:w", (void *)&watched);
    CHECK(!perftap_counters_open((const char *[]){"page-faults", name}, 2, PERFTAP_THIS_THREAD, &set));
    CHECK(!perftap_counters_enable(set));
    work(1000);
    CHECK(!perftap_counters_enable(set));
    work(500);
    CHECK(!perftap_counters_disable(set, inner, 2) && !perftap_counters_disable(set, outer, 2));
    CHECK(perftap_counters_disable(set, outer, 2) == PERFTAP_ERROR_MISUSE);
    CHECK(!inner[0].why && inner[0].value == 500 && inner[1].value == 100 && outer[1].value == 300);
    perftap_counters_close(set);
}

/* Carries out one command. */
static void obey(const char *verb, const char *text) {
    long number = atol(text);
    char name[32];
#define IS(name) !strcmp(verb, name)
    if (IS("begin")) perftap_region_begin(text);
    else if (IS("end")) perftap_region_end();
    else if (IS("work")) work(number);
    else if (IS("nest")) nest(NULL);
    else if (IS("threads")) in_threads(number, nest);
    else if (IS("thread-leaves-open")) in_threads(1, leave_open);
    else if (IS("recurse")) recurse(number);
    else if (IS("split")) split(number);
    else if (IS("killed-child")) {
        if (!fork()) {
            nest(NULL);
            leave_open(NULL);
            raise(SIGKILL);
        }
        wait(NULL);
    } else if (IS("system")) CHECK(!system(text));
    else if (IS("names"))
        while (number--) {
            sprintf(name, "name %ld", number);
            REGION(name, );
        }
    else if (IS("steps"))
        for (long i = 1; i <= number; i++) REGION("step", work(5 * i));
    else if (IS("reuse-descriptors")) reuse_descriptors();
    else if (IS("first-descriptor")) {
        int fd = dup(0);
        CHECK(fd == 3);
        close(fd);
    } else if (IS("abuse")) misuse_api();
    else if (IS("count")) check_counters();
    else if (IS("unshare")) CHECK(!unshare(CLONE_NEWUTS));
    else if (IS("init")) CHECK(!perftap_init(text));
    else if (IS("shutdown")) perftap_shutdown();
    else if (IS("start")) CHECK(!perftap_start(text));
    else if (IS("stop")) CHECK(!perftap_stop());
    else if (IS("start-fails")) CHECK(perftap_start(NULL) == PERFTAP_ERROR_NO_AGENT);
    else if (IS("window")) {
        uint64_t id;
        uint64_t inner_id;
        perftap_window_location location;
        CHECK(!perftap_window_open(text, &id));
        nest(NULL);
        CHECK(!perftap_window_open_located(NULL, &inner_id, &location) && !perftap_window_close(inner_id));
        CHECK(location.number > 0 && location.directory[0] == '/' && !access(location.directory, F_OK));
        CHECK(!perftap_window_close(id));
    } else abort();
}

int main(void) {
    char line[1024];
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        char *verb = strtok(line, " \n"), *text = strtok(NULL, "\n");
        if (!strcmp(verb, "address")) printf("%p\n", (void *)&watched);
        else {
            obey(verb, text ? text : "");
            puts("done");
        }
    }
}
