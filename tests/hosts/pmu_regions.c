/* Retires known numbers of aarch64 instructions in regions and under counters. Each line of input is a
 * command, which is answered with the numbers that it has measured, or else with "done". */
#define _GNU_SOURCE
#include <fcntl.h>
#include <inttypes.h>
#include <linux/perf_event.h>
#include <perftap.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { STEP = 10000, PAGE_BYTES = 4096 };

static const char *const names[] = {"instructions:u", "cycles:u"};

/* The set that the commands share. */
static perftap_counters *set;

static void retire(long instructions) {
    long rounds = instructions / 2;
    __asm__ volatile("1: subs %0, %0, 1\n b.ne 1b" : "+r"(rounds) : : "cc");
}

static void in_region(const char *name, long instructions) {
    perftap_region_begin(name);
    retire(instructions);
    perftap_region_end();
}

/* Retires `millions` of instructions in "outer" itself, and three times as many in its child. */
static void nest(long millions) {
    perftap_region_begin("outer");
    retire(millions * 1000000);
    in_region("inner", 3 * millions * 1000000);
    perftap_region_end();
}

static void *nest_in_thread(void *millions) {
    nest(*(long *)millions);
    return NULL;
}

static void steps(long count) {
    while (count--) in_region("step", STEP);
}

static void *step_for_ever(void *unused) {
    for (;;) in_region("step", 2);
    return unused;
}

/* Takes the cycle counter as the NMI watchdog does, and `others` of the general counters. */
static void pin(long others) {
    for (long index = 0; index <= others; index++) {
        struct perf_event_attr attr = {.size = sizeof attr, .pinned = 1};
        attr.config = index == 0 ? PERF_COUNT_HW_CPU_CYCLES : PERF_COUNT_HW_INSTRUCTIONS;
        CHECK(syscall(SYS_perf_event_open, &attr, -1, 0, -1, 0) >= 0);
    }
}

/* Returns how many times this thread has called `read`. */
static long reads_so_far(void) {
    char text[512] = {0};
    int file = open("/proc/thread-self/io", O_RDONLY);
    CHECK(read(file, text, sizeof text - 1) > 0);
    close(file);
    return atol(strstr(text, "syscr:") + strlen("syscr:"));
}

/* Returns the number of counters' pages that are mapped, and stores the address of one. */
static long mapped_pages(void **address) {
    char line[512];
    long pages = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) {
        if (strstr(line, " r--s ") && strstr(line, "[perf_event]")) {
            *address = (void *)strtoul(line, NULL, 16);
            pages++;
        }
    }
    fclose(maps);
    return pages;
}

static void switch_user_access(const char *value) {
    int file = open("/proc/sys/kernel/perf_user_access", O_WRONLY);
    CHECK(write(file, value, 1) == 1);
    close(file);
}

/* Prints the instructions that the set counts over a loop, and the calls of `read` that it makes. */
static void count_loop(long instructions, int switches_access_off) {
    perftap_count counts[2];
    long reads = reads_so_far();
    CHECK(!perftap_counters_enable(set));
    retire(instructions);
    if (switches_access_off) switch_user_access("0");
    CHECK(!perftap_counters_disable(set, counts, 2));
    CHECK(!counts[0].why && !counts[1].why && counts[0].share_of_time == 1);
    printf("%" PRIu64 " %ld\n", counts[0].value, reads_so_far() - reads - 1);
}

static void count_instructions(long instructions) {
    perftap_instructions *handle;
    uint64_t count;
    CHECK(!perftap_instructions_start(&handle));
    if (instructions) retire(instructions);
    CHECK(!perftap_instructions_end(handle, &count));
    printf("%" PRIu64 "\n", count);
}

static void *misuse_set(void *unused) {
    CHECK(perftap_counters_enable(set) == PERFTAP_ERROR_MISUSE);
    return unused;
}

/* A child has none of its parent's pages. It must neither read them, nor unmap what it has put there. */
static void misuse_set_in_child(void) {
    void *page = NULL;
    int status;
    CHECK(mapped_pages(&page) > 0);
    /* A bare `clone` runs no fork handlers. */
    if (syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) == 0) {
        misuse_set(NULL);
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
        CHECK(mmap(page, PAGE_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0) == page);
        perftap_counters_close(set);
        *(volatile char *)page = 1;
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
}

static void steps_in_child(long count) {
    int status;
    if (fork() == 0) {
        steps(count);
        _exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
}

/* Takes user access away, or gives it back, at whichever instruction the timer interrupts. */
static void toggle_access(int signal) {
    static int is_on;
    (void)signal;
    switch_user_access((is_on = !is_on) ? "1" : "0");
}

/* Prints the fewest and the most instructions that an empty pair counts while access comes and goes. */
static void count_while_toggling(long pairs) {
    uint64_t fewest = UINT64_MAX, most = 0;
    struct itimerval often = {{0, 97}, {0, 97}}, never = {{0, 0}, {0, 0}};
    signal(SIGALRM, toggle_access);
    setitimer(ITIMER_REAL, &often, NULL);
    while (pairs--) {
        perftap_count count;
        CHECK(!perftap_counters_enable(set) && !perftap_counters_disable(set, &count, 1) && !count.why);
        if (count.value < fewest) fewest = count.value;
        if (count.value > most) most = count.value;
    }
    setitimer(ITIMER_REAL, &never, NULL);
    switch_user_access("1");
    printf("%" PRIu64 " %" PRIu64 "\n", fewest, most);
}

/* Prints the instructions that CPU 0 retires while a child runs a loop, or else the error. */
static void count_cpu(long instructions) {
    perftap_counters *cpu;
    perftap_count count;
    CHECK(perftap_counters_open_cpu(names, 1, 4000, &cpu) == PERFTAP_ERROR_ARGUMENT);
    if (perftap_counters_open_cpu(names, 1, 0, &cpu) == PERFTAP_ERROR_UNAVAILABLE) {
        puts(perftap_last_error());
        return;
    }
    CHECK(!perftap_counters_enable(cpu));
    if (fork() == 0) {
        retire(instructions);
        _exit(0);
    }
    wait(NULL);
    CHECK(!perftap_counters_disable(cpu, &count, 1) && !count.why);
    perftap_counters_close(cpu);
    printf("%" PRIu64 "\n", count.value);
}

#define IS(name) !strcmp(verb, name)

/* Carries out a command that prints numbers. Returns 0 if it is not one. */
static int measure(const char *verb, long number) {
    void *page;
    if (IS("reads")) printf("%ld\n", reads_so_far());
    else if (IS("pages")) printf("%ld\n", mapped_pages(&page));
    else if (IS("count")) count_loop(number, 0);
    else if (IS("count-losing-access")) count_loop(number, 1);
    else if (IS("count-toggling-access")) count_while_toggling(number);
    else if (IS("count-cpu")) count_cpu(number);
    else if (IS("instructions")) count_instructions(number);
    else return 0;
    return 1;
}

static void obey(const char *verb, long number) {
    pthread_t thread;
    if (IS("pin")) pin(number);
    else if (IS("nest")) nest(number);
    else if (IS("nest-in-thread"))
        CHECK(!pthread_create(&thread, NULL, nest_in_thread, &number) && !pthread_join(thread, NULL));
    else if (IS("steps")) steps(number);
    else if (IS("steps-in-child")) steps_in_child(number);
    else if (IS("steps-losing-access")) {
        steps(number);
        switch_user_access("0");
        steps(number);
    } else if (IS("step-for-ever")) CHECK(!pthread_create(&thread, NULL, step_for_ever, NULL));
    else if (IS("windows"))
        while (number--) CHECK(!perftap_start(NULL) && !usleep(3000) && !perftap_stop());
    else if (IS("open"))
        while (number--) CHECK(!perftap_counters_open(names, 2, PERFTAP_THIS_THREAD, &set));
    else if (IS("close")) perftap_counters_close(set);
    else if (IS("misuse-in-thread"))
        CHECK(!pthread_create(&thread, NULL, misuse_set, NULL) && !pthread_join(thread, NULL));
    else if (IS("misuse-in-child")) misuse_set_in_child();
    else abort();
    puts("done");
}

int main(void) {
    char line[256];
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (fgets(line, sizeof line, stdin)) {
        char *verb = strtok(line, " \n"), *text = strtok(NULL, "\n");
        long number = text ? atol(text) : 0;
        if (!measure(verb, number)) obey(verb, number);
    }
}
