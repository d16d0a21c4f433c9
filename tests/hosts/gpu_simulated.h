/* A simulated device with one queue, for the stand-ins of CUDA and ROCm. Its thread sleeps where a GPU would compute.
 * FAULT names what a stand-in does wrong. */
#include "gpu_device.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* A tool that breaks one of the vendor's rules ends the job. */
#define RULE(holds) ((holds) ? (void)0 : (fprintf(stderr, "broken rule: %s\n", #holds), abort()))

enum direction { NO_COPY, TO_DEVICE, ON_DEVICE, TO_HOST };
enum { QUEUE_LENGTH = 1024, MILLISECOND = 1000000 };

struct work {
    enum kernel kernel;
    enum direction direction;
    size_t bytes;
    uint32_t correlation;
    /* Whether a tool was tracing at the launch, and where the stand-in keeps the record. */
    int is_traced;
    void *record;
    /* These are on the monotonic clock. */
    uint64_t start_ns, end_ns;
};

/* The stand-in provides this. The device's thread calls it when traced work has ended. */
static void complete(const struct work *work);

static struct work queue[QUEUE_LENGTH];
static uint64_t submitted, finished, times_ns[KERNELS], checksum;
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t queue_changed = PTHREAD_COND_INITIALIZER;
static _Atomic int is_at_gate, is_gate_open;
static _Atomic uint32_t last_correlation;
static int driver_descriptor;
static struct stat driver_file;

static int has_fault(const char *name) { return getenv("FAULT") && !strcmp(getenv("FAULT"), name); }

static uint64_t read_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* A driver's descriptor means another file, or none, to a thread that has a descriptor table of its own. */
static void use_driver(void) {
    struct stat file;
    RULE(!fstat(driver_descriptor, &file) && file.st_ino == driver_file.st_ino);
}

static void *run_device(void *unused) {
    static const int microseconds[KERNELS] = {[SHORT] = 2000, [LONG] = 6000, [COLLECTIVE] = 4000};
    for (pthread_mutex_lock(&queue_lock);; pthread_cond_broadcast(&queue_changed)) {
        while (finished == submitted)
            pthread_cond_wait(&queue_changed, &queue_lock);
        struct work *work = &queue[finished % QUEUE_LENGTH];
        pthread_mutex_unlock(&queue_lock);
        work->start_ns = read_ns(CLOCK_MONOTONIC);
        if (work->direction || microseconds[work->kernel]) usleep(work->direction ? 500 : microseconds[work->kernel]);
        for (is_at_gate = work->kernel == GATED; is_at_gate && !is_gate_open;)
            usleep(1000);
        work->end_ns = read_ns(CLOCK_MONOTONIC);
        if (work->is_traced) complete(work);
        pthread_mutex_lock(&queue_lock);
        if (!work->direction) times_ns[work->kernel] += work->end_ns - work->start_ns;
        checksum = 31 * checksum + work->kernel + work->bytes;
        finished++;
    }
    return unused;
}

static void open_driver(void) {
    pthread_t thread;
    driver_descriptor = memfd_create("driver", 0);
    RULE(!fstat(driver_descriptor, &driver_file) && !pthread_create(&thread, NULL, run_device, NULL));
}

static void submit(struct work work) {
    pthread_mutex_lock(&queue_lock);
    RULE(submitted - finished < QUEUE_LENGTH);
    queue[submitted++ % QUEUE_LENGTH] = work;
    pthread_cond_broadcast(&queue_changed);
    pthread_mutex_unlock(&queue_lock);
}

static void wait_for_queue(void) {
    pthread_mutex_lock(&queue_lock);
    while (finished < submitted)
        pthread_cond_wait(&queue_changed, &queue_lock);
    pthread_mutex_unlock(&queue_lock);
}

void device_wait_at_gate(void) {
    while (!is_at_gate)
        usleep(1000);
}

void device_open_gate(void) {
    is_gate_open = 1;
    wait_for_queue();
    is_at_gate = is_gate_open = 0;
}

uint64_t device_time_ns(enum kernel kernel) {
    uint64_t time_ns = times_ns[kernel];
    times_ns[kernel] = 0;
    return time_ns;
}

uint64_t device_checksum(void) { return checksum; }
