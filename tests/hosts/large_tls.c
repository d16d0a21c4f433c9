/* Has more static TLS than a small stack has room for, as an OpenMP `threadprivate` array gives it. */
#include <stdio.h>

static __thread volatile char scratch[TLS_BYTES];

int main(void) {
    scratch[TLS_BYTES - 1] = 1;
    puts("ready");
    fflush(stdout);
    while (getchar() != EOF) {}
    return scratch[TLS_BYTES - 1] - 1;
}
