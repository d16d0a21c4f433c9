/* Times the creation of threads and context switches.
 *
 * Each line of input is a command with a number:
 *   create N    creates and joins N threads, and answers with the nanoseconds for each
 *   pair P      starts pair P, which is 0 or 1: two threads on one CPU, in place of any earlier ones
 *   switch P    has pair P wake each other in turn, and answers with the nanoseconds for each switch */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define ROUND_TRIPS 50000

struct pair {
    pthread_t threads[2];
    sem_t requested, finished, ping, pong;
    int is_running;
};

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static void *do_nothing(void *unused) { return unused; }

static double time_creation(long count) {
    double began = now_ns();
    for (long i = 0; i < count; i++) {
        pthread_t thread;
        if (pthread_create(&thread, NULL, do_nothing, NULL)) abort();
        pthread_join(thread, NULL);
    }
    return (now_ns() - began) / count;
}

static void *send_pings(void *argument) {
    struct pair *pair = argument;
    while (sem_wait(&pair->requested) == 0 && pair->is_running) {
        for (int i = 0; i < ROUND_TRIPS; i++) {
            sem_post(&pair->ping);
            sem_wait(&pair->pong);
        }
        sem_post(&pair->finished);
    }
    return NULL;
}

static void *answer_pings(void *argument) {
    struct pair *pair = argument;
    while (sem_wait(&pair->ping) == 0 && pair->is_running) sem_post(&pair->pong);
    return NULL;
}

static void end_pair(struct pair *pair) {
    pair->is_running = 0;
    sem_post(&pair->requested);
    sem_post(&pair->ping);
    for (int i = 0; i < 2; i++) pthread_join(pair->threads[i], NULL);
}

static void start_pair(struct pair *pair) {
    cpu_set_t one_cpu;
    pthread_attr_t attributes;
    if (pair->is_running) end_pair(pair);
    sem_t *semaphores[] = {&pair->requested, &pair->finished, &pair->ping, &pair->pong};
    for (int i = 0; i < 4; i++) sem_init(semaphores[i], 0, 0);
    pair->is_running = 1;
    CPU_ZERO(&one_cpu);
    CPU_SET(sched_getcpu(), &one_cpu);
    pthread_attr_init(&attributes);
    pthread_attr_setaffinity_np(&attributes, sizeof one_cpu, &one_cpu);
    if (pthread_create(&pair->threads[0], &attributes, send_pings, pair) ||
        pthread_create(&pair->threads[1], &attributes, answer_pings, pair))
        abort();
    pthread_attr_destroy(&attributes);
}

static double time_switches(struct pair *pair) {
    double began = now_ns();
    sem_post(&pair->requested);
    sem_wait(&pair->finished);
    return (now_ns() - began) / (2.0 * ROUND_TRIPS);
}

int main(void) {
    static struct pair pairs[2];
    char verb[16];
    long number;
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (scanf("%15s %ld", verb, &number) == 2) {
        if (!strcmp(verb, "create")) printf("%.1f\n", time_creation(number));
        else if (!strcmp(verb, "switch")) printf("%.1f\n", time_switches(&pairs[number != 0]));
        else if (!strcmp(verb, "pair")) {
            start_pair(&pairs[number != 0]);
            puts("done");
        } else abort();
    }
}
