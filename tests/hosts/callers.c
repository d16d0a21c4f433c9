/* Spends its time below known callers, in each kind of code that an unwinder meets on aarch64. It prints
 * whether its return addresses are signed. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>

#define KEPT __attribute__((noipa))

/* The calls are short, so that many samples fall into prologues and epilogues. */
enum { ROUNDS = 100000, LEAF_TURNS = 10 };

/* Adding to this after a call keeps the call from becoming a jump. */
static volatile long counter;
static volatile sig_atomic_t was_signalled;

/* With counted instructions, a loop of a fixed length can be exactly in step with the sampling period, so that
 * all its samples fall on one instruction. Each round therefore ends with a pause of a random length. */
static inline __attribute__((always_inline)) void pause_at_random(void) {
    static uint32_t state;
    state = state * 1664525 + 1013904223;
    for (uint32_t turns = state >> 29; turns; turns--) __asm__ volatile("");
}

KEPT static void leaf(int turns) {
    while (turns--) counter++;
}

KEPT static void via_a(void) {
    leaf(3 * LEAF_TURNS);
    counter++;
}

KEPT static void via_b(void) {
    leaf(LEAF_TURNS);
    counter++;
}

KEPT static void outer(void) {
    for (int round = 0; round < ROUNDS; round++) {
        via_a();
        via_b();
        pause_at_random();
    }
}

KEPT static void *in_thread(void *unused) {
    outer();
    counter++;
    return unused;
}

KEPT static void on_signal(int number) {
    leaf(20 * ROUNDS);
    was_signalled = number;
}

KEPT static void interrupted_leaf(void) {
    while (!was_signalled) {}
}

KEPT static void await_signal(void) {
    /* The timer counts only user time, so it does not expire inside `setitimer`. */
    struct itimerval soon = {.it_value.tv_usec = 10000};
    signal(SIGVTALRM, on_signal);
    setitimer(ITIMER_VIRTUAL, &soon, NULL);
    interrupted_leaf();
    counter++;
}

/* Neither the PLT nor the vDSO has CFI. */
KEPT static void read_clock(void) {
    struct timespec now;
    for (int round = 0; round < 2 * ROUNDS; round++) {
        clock_gettime(CLOCK_MONOTONIC, &now);
        pause_at_random();
    }
}

/* This is written as OpenBLAS's kernels are: it has a frame, but no frame record and no CFI. */
void assembly_leaf(long turns);
__asm__(".text\n"
        ".type assembly_leaf, %function\n"
        "assembly_leaf:\n"
        "   sub sp, sp, #48\n"
        "   stp x19, x29, [sp, #16]\n"
        "   mov x29, x0\n"
        "1: subs x29, x29, #1\n"
        "   b.ne 1b\n"
        "   ldp x19, x29, [sp, #16]\n"
        "   add sp, sp, #48\n"
        "   ret\n"
        ".size assembly_leaf, . - assembly_leaf\n");

KEPT static void call_assembly(void) {
    for (int round = 0; round < ROUNDS; round++) {
        assembly_leaf(5 * LEAF_TURNS);
        pause_at_random();
    }
}

/* Only a frame record leads on from generated code. */
__attribute__((optimize("no-omit-frame-pointer"))) KEPT static void call_generated(void) {
    /* These are `subs x0, x0, #1`, `b.ne .-4` and `ret`. */
    static const uint32_t instructions[] = {0xf1000400, 0x54ffffe1, 0xd65f03c0};
    char *code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memcpy(code, instructions, sizeof instructions);
    __builtin___clear_cache(code, code + sizeof instructions);
    ((void (*)(long))code)(50 * ROUNDS);
    counter++;
}

int main(void) {
    pthread_t thread;
    outer();
    pthread_create(&thread, NULL, in_thread, NULL);
    pthread_join(thread, NULL);
    await_signal();
    read_clock();
    call_assembly();
    call_generated();
#ifdef __ARM_FEATURE_PAC_DEFAULT
    if (getauxval(AT_HWCAP) & HWCAP_PACA) return puts("signed") < 0;
#endif
    return puts("not signed") < 0;
}
