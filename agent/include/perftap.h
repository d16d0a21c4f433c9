/* The C and C++ interface of perftap, for use inside the program that is measured.
 *
 * An agent is the thread that measures a process and its descendants. A session is a named group of
 * agents that obey the same commands. A window is one measured period of a session. A region is a part
 * of the program that the program itself names, and for which each window has separate figures.
 *
 *     cc job.c $(PKG_CONFIG_PATH=$(perftap lib-path --include-dir) pkg-config --cflags --libs perftap)
 *
 * Every function may be called from any thread. A function that returns int gives 0 for success, or
 * else a negative PERFTAP_ERROR_ code. perftap_last_error() then names the cause and the remedy. */
#ifndef PERFTAP_H
#define PERFTAP_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A function that ends a count is bound when the program is loaded. Otherwise its first call would run the
 * dynamic linker, and count that. With a compiler that lacks the attribute, link with -Wl,-z,now. */
#ifdef __has_attribute
#if __has_attribute(__noplt__)
#define PERFTAP_BIND_NOW __attribute__((__noplt__))
#endif
#endif
#ifndef PERFTAP_BIND_NOW
#define PERFTAP_BIND_NOW
#endif

/* ---- Errors ---- */

enum {
    PERFTAP_ERROR_SYSTEM = -1,      /* The operating system refused something. */
    PERFTAP_ERROR_ARGUMENT = -2,    /* An argument or a PERFTAP_ variable is not valid. */
    PERFTAP_ERROR_NO_AGENT = -3,    /* No agent measures this process. */
    PERFTAP_ERROR_NO_ANSWER = -4,   /* An agent of the session did not answer. */
    PERFTAP_ERROR_UNAVAILABLE = -5, /* This machine cannot count the event, or this user may not. */
    PERFTAP_ERROR_MISUSE = -6       /* Calls came in the wrong order, or from the wrong thread. */
};

/* Returns the message of this thread's latest error. It is never NULL, and is valid until the
 * thread's next error. */
const char *perftap_last_error(void);

/* ---- The agent ---- */

/* Starts an agent for this process in the named session. If `session` is NULL, the name is that in
 * PERFTAP_SESSION, or else the program's. The call does nothing if the process already has an agent,
 * as it does under `perftap run`. */
int perftap_init(const char *session);

/* Closes an open window, and ends the agent that perftap_init started. The same happens when the
 * program ends. */
void perftap_shutdown(void);

/* ---- Windows ----
 *
 * These functions act on the session of the nearest agent, which is this process's or an ancestor's. */

/* Opens a window, as `perftap start` does. `label` may be NULL. If a window is already open, it stays open. */
int perftap_start(const char *label);

/* Closes the open window, as `perftap stop` does, and returns once it is on disk. */
int perftap_stop(void);

/* Opens a window like perftap_start, and stores in `*window` a value for perftap_window_close. */
int perftap_window_open(const char *label, uint64_t *window);

/* Where a window is recorded. `perftap report DIRECTORY -w NUMBER` reads it. */
typedef struct perftap_window_location {
    uint32_t number;
    char directory[4096];
} perftap_window_location;

/* Opens a window like perftap_window_open. Unless `location` is NULL, it also stores where that window
 * is recorded, or the one that was open already. */
int perftap_window_open_located(const char *label, uint64_t *window, perftap_window_location *location);

/* Closes the window only if the matching perftap_window_open opened it. A window that somebody else
 * had opened stays open. */
int perftap_window_close(uint64_t window);

/* ---- Regions ----
 *
 * Each thread has a stack of open regions. A region's name is copied, up to its first 255 bytes. */

/* Begins a region in this thread. */
void perftap_region_begin(const char *name);

/* Ends this thread's innermost region. It does nothing if no region is open. */
PERFTAP_BIND_NOW void perftap_region_end(void);

/* Begins a region like perftap_region_begin, and returns a token for perftap_region_leave. */
uint64_t perftap_region_enter(const char *name);

/* Ends the region that has this token, and any regions that were left open inside it. */
PERFTAP_BIND_NOW void perftap_region_leave(uint64_t region);

/* ---- Regions in coroutines ----
 *
 * These functions are for language bindings, such as Python's. A suspended region is still open, but is
 * on no thread's stack, so it gets no counts and no samples. */

/* The reasons for which a region can be suspended. */
enum {
    PERFTAP_SUSPEND_WAITING = 0,   /* It is waiting, and the time counts as its wall time. */
    PERFTAP_SUSPEND_YIELDED = 1,   /* It has yielded a value, and the time belongs to its consumer. */
    PERFTAP_SUSPEND_UNOBSERVED = 2 /* The binding cannot tell whether it is running or waiting. */
};

/* Takes the region that has this token off this thread's stack, and returns a handle. Any thread may
 * then resume or discard the handle, once. */
uint64_t perftap_region_suspend(uint64_t region, int reason);

/* Puts a suspended region on this thread's stack, without counting a new call. Returns its new token. */
uint64_t perftap_region_resume(uint64_t handle, const char *name);

/* Ends a suspended region. */
void perftap_region_discard(uint64_t handle);

/* ---- Counters ----
 *
 * Counters need no agent. Calls that enable and disable a set come in pairs. The pairs can nest, and
 * each gives its own counts. */

/* A set of counters. Two threads must not use one set at the same time. */
typedef struct perftap_counters perftap_counters;

/* The scopes of a set, which say whose events it counts. */
enum { PERFTAP_THIS_THREAD = 0, PERFTAP_WHOLE_PROCESS = 1 };

/* The count of one event. */
typedef struct perftap_count {
    const char *why;      /* NULL, or the reason that there is no value. The text is never freed. */
    uint64_t value;       /* The number of events. Clocks count nanoseconds. */
    double share_of_time; /* Below 1 if the event was multiplexed, which makes the value an estimate. */
    int is_user_only;     /* Not 0 if the kernel's share is left out, because this user may not measure it. */
} perftap_count;

/* Opens a set of the `length` events in `names`, which are written as for `perftap start -e`, and
 * stores it in `*counters`. */
int perftap_counters_open(const char *const *names, size_t length, int scope, perftap_counters **counters);

/* Opens a set like perftap_counters_open, which counts all that runs on one CPU. That needs root,
 * CAP_PERFMON, or kernel.perf_event_paranoid at 0. */
int perftap_counters_open_cpu(const char *const *names, size_t length, unsigned cpu,
                              perftap_counters **counters);

/* Begins a pair. */
int perftap_counters_enable(perftap_counters *counters);

/* Ends the innermost pair. `counts` receives what each event has counted since the pair began, in the
 * order of the names, up to `length` entries. */
PERFTAP_BIND_NOW
int perftap_counters_disable(perftap_counters *counters, perftap_count *counts, size_t length);

/* Frees the set. */
void perftap_counters_close(perftap_counters *counters);

/* A running count of the instructions that one thread retires in user space. */
typedef struct perftap_instructions perftap_instructions;

/* Starts to count this thread's instructions, and stores the running count in `*handle`. */
int perftap_instructions_start(perftap_instructions **handle);

/* Stores the number of instructions since the start in `*count`. It frees the handle, even if it fails. */
PERFTAP_BIND_NOW int perftap_instructions_end(perftap_instructions *handle, uint64_t *count);

#undef PERFTAP_BIND_NOW

#ifdef __cplusplus
}

namespace perftap {

/* A region that ends with its scope, even if an exception leaves that scope. */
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
