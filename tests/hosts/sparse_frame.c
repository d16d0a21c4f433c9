// Spins in a function whose frame has pages that are never touched, until it is killed.
#include <pthread.h>
#include <stdio.h>

__attribute__((noinline)) static void sparse(void) {
    volatile char large[20000];
    puts("ready");
    fflush(stdout);
    for (large[0] = 0;; large[0]++) {
    }
}

static void *begin(void *unused) {
    sparse();
    return unused;
}

// A new thread's stack has not been touched by the dynamic linker.
int main(void) {
    pthread_t thread;
    return pthread_create(&thread, NULL, begin, NULL) || pthread_join(thread, NULL);
}
