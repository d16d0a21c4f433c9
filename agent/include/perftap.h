/* perftap from C and C++: windows, regions and counters.
 *
 *     cc job.c $(PKG_CONFIG_PATH=$(perftap lib-path --include-dir) pkg-config --cflags --libs perftap)
 *
 * Every function may be called from any thread. One that returns int gives 0, or a negative
 * PERFTAP_ERROR_, and then perftap_last_error() names the cause and the remedy. */
#ifndef PERFTAP_H
#define PERFTAP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
    PERFTAP_ERROR_SYSTEM = -1,      /* the system refused something */
    PERFTAP_ERROR_ARGUMENT = -2,    /* a name, a label or a PERFTAP_ variable cannot be used */
    PERFTAP_ERROR_NO_AGENT = -3,    /* no agent measures this process */
    PERFTAP_ERROR_NO_ANSWER = -4,   /* some agent of the session did not answer */
    PERFTAP_ERROR_UNAVAILABLE = -5, /* this machine cannot count the event, or this user may not */
    PERFTAP_ERROR_MISUSE = -6       /* calls in the wrong order, or from the wrong thread */
};

/* This thread's latest error, until its next. Never null. */
const char *perftap_last_error(void);

/* Gives this process an agent in `session`; with NULL, in PERFTAP_SESSION or else one named after
 * the program. Does nothing if it has one, as under `perftap run`. */
int perftap_init(const char *session);

/* Closes an open window, and ends the agent that perftap_init started. The program's end does too. */
void perftap_shutdown(void);

/* As `perftap start` and `perftap stop`, on the session of the nearest agent. `label` may be NULL. */
int perftap_start(const char *label);
int perftap_stop(void);

/* The same, but closing leaves a window open that somebody else had opened. */
int perftap_window_open(const char *label, uint64_t *window);
int perftap_window_close(uint64_t window);

/* A region of this thread. The name is copied, up to 255 bytes. An end with no region does nothing. */
void perftap_region_begin(const char *name);
void perftap_region_end(void);

/* The same, but leaving ends that very region, with any that were left open inside it. */
uint64_t perftap_region_enter(const char *name);
void perftap_region_leave(uint64_t region);

/* For the coroutines of a language binding, such as Python's. Suspending takes a region off this
 * thread's stack, and gives a handle that any thread may resume or discard, once. */
enum { PERFTAP_SUSPEND_WAITING = 0, PERFTAP_SUSPEND_YIELDED = 1, PERFTAP_SUSPEND_UNOBSERVED = 2 };
uint64_t perftap_region_suspend(uint64_t region, int reason);
uint64_t perftap_region_resume(uint64_t handle, const char *name);
void perftap_region_discard(uint64_t handle);

/* Counters need no agent. Enable and disable come in pairs, which nest; each gives its own counts.
 * A set is not for two threads at once. */
typedef struct perftap_counters perftap_counters;

enum { PERFTAP_THIS_THREAD = 0, PERFTAP_WHOLE_PROCESS = 1 };

typedef struct perftap_count {
    const char *why;      /* NULL, or why there is no value; valid for ever */
    uint64_t value;       /* clocks count nanoseconds */
    double share_of_time; /* below 1 if the value is an estimate, as the event took turns on the PMU */
    int is_user_only;     /* the kernel's share is left out, because this user may not see it */
} perftap_count;

int perftap_counters_open(const char *const *names, size_t length, int scope, perftap_counters **counters);
int perftap_counters_enable(perftap_counters *counters);
/* `counts` gets an entry for each name, in their order, up to `length`. */
int perftap_counters_disable(perftap_counters *counters, perftap_count *counts, size_t length);
void perftap_counters_close(perftap_counters *counters);

/* Instructions that this thread retires in user space. Ending frees the handle, whatever it returns. */
typedef struct perftap_instructions perftap_instructions;
int perftap_instructions_start(perftap_instructions **handle);
int perftap_instructions_end(perftap_instructions *handle, uint64_t *count);

#ifdef __cplusplus
}

namespace perftap {

/* A region that lasts until the end of its scope, however that is left. */
class Region {
public:
    explicit Region(const char *name) : region_(perftap_region_enter(name)) {}
    ~Region() { perftap_region_leave(region_); }
    Region(const Region &) = delete;
    Region &operator=(const Region &) = delete;

private:
    uint64_t region_;
};

} /* namespace perftap */
#endif

#endif
