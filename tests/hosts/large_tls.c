/* Has TLS_BYTES of static thread-local storage, as a program with an OpenMP `threadprivate` array does. That
 * can be more than fits on a thread's stack if the stack is small. */
#include <stdio.h>

static __thread volatile char scratch[TLS_BYTES];

int main(void) {
    scratch[TLS_BYTES - 1] = 1;
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) {}
    return scratch[TLS_BYTES - 1] - 1;
}
