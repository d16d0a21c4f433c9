/* With -DLIBRARY, this imitates the ROCTx library and prints each call, to show what a vendor's tool would
 * receive. Otherwise it is a program with ROCTx annotations. */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>

#ifdef LIBRARY
static __thread int level;

void roctxMarkA(const char *name) { printf("mark %s\n", name); }

int roctxRangePushA(const char *name) {
    printf("push %s\n", name);
    return level++;
}

int roctxRangePop(void) {
    puts("pop");
    return level ? --level : -1;
}

uint64_t roctxRangeStartA(const char *name) {
    printf("start %s\n", name);
    return 77;
}

void roctxRangeStop(uint64_t id) { printf("stop %d\n", (int)id); }
#else
void roctxMarkA(const char *), roctxRangeStop(uint64_t);
int roctxRangePushA(const char *), roctxRangePop(void);
uint64_t roctxRangeStartA(const char *);

static void *stop(void *id) {
    roctxRangeStop(*(uint64_t *)id);
    return NULL;
}

int annotated(void) {
    pthread_t thread;
    printf("%d\n", roctxRangePushA("outer"));
    uint64_t id = roctxRangeStartA("transfer");
    printf("%d\n", roctxRangePushA("inner"));
    roctxMarkA("here");
    for (int i = 0; i < 3; i++) printf("%d\n", roctxRangePop());
    pthread_create(&thread, NULL, stop, &id);
    return pthread_join(thread, NULL) + fflush(stdout);
}

int main(void) { return annotated(); }
#endif
