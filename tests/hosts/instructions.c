/* A job that executes known numbers of instructions on request. It runs only on aarch64.
 *
 * Each line of input is a command with an optional argument, and is answered with "done". */
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline, noclone))

/* Executes `count` instructions, two in each round. */
static inline __attribute__((always_inline)) void execute(long count) {
    __asm__ volatile("1: subs %0, %0, #2\n b.gt 1b" : "+r"(count) : : "cc");
}

NOINLINE void heavy(long count) { execute(count / 4 * 3); }

NOINLINE void light(long count) { execute(count / 4); }

static void *sleep_for_ever(void *unused) {
    for (;;) pause();
    return unused;
}

static void *serve(void *unused) {
    char line[64], command[32];
    while (fgets(line, sizeof line, stdin)) {
        long count = 0;
        pthread_t thread;
        if (sscanf(line, "%31s %ld", command, &count) < 1) continue;
        if (!strcmp(command, "execute")) {
            heavy(count);
            light(count);
        } else if (!strcmp(command, "sleeper")) {
            pthread_create(&thread, NULL, sleep_for_ever, NULL);
            usleep(1000);
        } else if (!strcmp(command, "hand-over")) {
            /* A new thread carries out the remaining commands, and this one sleeps. */
            puts("done");
            pthread_create(&thread, NULL, serve, NULL);
            pthread_join(thread, NULL);
            break;
        }
        puts("done");
    }
    return unused;
}

int main(void) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    serve(NULL);
    return 0;
}
