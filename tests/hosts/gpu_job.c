/* A GPU job with known answers, which takes commands on standard input. */
#define _GNU_SOURCE
#include "gpu_device.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noinline, noclone))
/* This keeps a function's last call from becoming a jump, so that the function stays on the stack. */
#define STAY() __asm__ volatile("")

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

KEEP static void forward(void) {
    device_launch(SHORT);
    STAY();
}

KEEP static void backward(void) {
    device_launch(LONG);
    STAY();
}

KEEP static void step(void) {
    forward();
    backward();
    device_synchronize();
    STAY();
}

KEEP static void next_batch(void) {
    usleep(60000);
    STAY();
}

KEEP static void preprocess(void) {
    for (double end = seconds() + 0.06; seconds() < end;)
        for (volatile int i = 0; i < 20000; i++) {}
}

/* Prints the mean time of a launch in nanoseconds. The waits between bursts do not count. */
static void launch_empty_kernels(long count) {
    double total = 0;
    for (long done = 0; done < count; done += 250) {
        double start = seconds();
        for (int i = 0; i < 250; i++)
            device_launch(EMPTY);
        total += seconds() - start;
        device_synchronize();
    }
    printf("%.0f\n", total * 1e9 / count);
}

static void *steps_on_thread(void *count) {
    for (long i = 0; i < (long)count; i++)
        step();
    return NULL;
}

static void obey(const char *verb, long count) {
    if (!strcmp(verb, "steps") || !strcmp(verb, "sleep") || !strcmp(verb, "spin")) {
        for (long i = 0; i < count; i++) {
            if (!strcmp(verb, "sleep")) next_batch();
            if (!strcmp(verb, "spin")) preprocess();
            step();
        }
    } else if (!strcmp(verb, "thread")) {
        pthread_t thread;
        pthread_create(&thread, NULL, steps_on_thread, (void *)count);
        pthread_join(thread, NULL);
    } else if (!strcmp(verb, "reduce")) {
        device_launch(COLLECTIVE);
        device_synchronize();
    } else if (!strcmp(verb, "copy")) {
        device_copy(count);
    } else if (!strcmp(verb, "gate")) {
        device_launch(GATED);
        device_wait_at_gate();
    } else if (!strcmp(verb, "release")) {
        device_open_gate();
        device_synchronize();
    } else if (!strcmp(verb, "call")) {
        /* The profiler's control functions are looked up, as they are in a job that does not link ROCTx. */
        int (*control)(uint64_t) = dlsym(RTLD_DEFAULT, count ? "roctxProfilerResume" : "roctxProfilerPause");
        if (!control || control(0)) exit(1);
    } else {
        exit(2);
    }
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* `workers N` forks four workers before the runtime starts, and each leaves with _exit after N steps. */
    if (argc == 3 && !strcmp(argv[1], "workers")) {
        for (int i = 0; i < 4; i++) {
            if (fork() == 0) {
                device_open();
                obey("steps", atol(argv[2]));
                _exit(0);
            }
        }
        int status = 0, failures = 0;
        while (wait(&status) > 0)
            failures += status != 0;
        return failures;
    }
    device_open();
    puts("ready");
    for (char line[99], verb[99]; fgets(line, sizeof line, stdin);) {
        long count = 0;
        sscanf(line, "%98s %ld", verb, &count);
        if (!strcmp(verb, "times")) {
            printf("%lu %lu\n", device_time_ns(SHORT), device_time_ns(LONG));
        } else if (!strcmp(verb, "checksum")) {
            printf("%lu\n", device_checksum());
        } else if (!strcmp(verb, "empty")) {
            launch_empty_kernels(count);
        } else {
            obey(verb, count);
            puts("done");
        }
    }
    return 0;
}
