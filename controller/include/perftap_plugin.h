/* The interface of an output plugin, which is a shared library that receives a recording as a stream of
 * records from `perftap export --plugin LIB`. A plugin runs in that command, never in the measured job,
 * and all its functions are called from one thread.
 *
 * A new minor version only adds kinds of record, and fields at the end of perftap_record. Before a plugin
 * reads a field that a later minor version added, it must check `minor` or the record's `size`. */
#ifndef PERFTAP_PLUGIN_H
#define PERFTAP_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PERFTAP_PLUGIN_VERSION_MAJOR 1
#define PERFTAP_PLUGIN_VERSION_MINOR 0

/* perftap_plugin_initialize returns this if the plugin was not written for the version that it is given. */
#define PERFTAP_PLUGIN_WRONG_VERSION (-1)

/* The kinds of record. All the records of a window, which is one measured period, come between its BEGIN
 * and its END. A plugin should skip any kind that it does not know. */
enum {
    /* A window begins. `name` is its label, if it has one. */
    PERFTAP_RECORD_BEGIN = 1,
    /* One sample. `name` is the thread's name, `value` is the sample's weight and `frames` is its stack.
     * `host`, `pid`, `tid` and `rank` say where it was taken. `duration_ns` is the CPU time that it stands
     * for, or 0 if the sampled event is not a clock. */
    PERFTAP_RECORD_SAMPLE = 2,
    /* One counter in one interval. `name` is the counter's name, and `value` is what one agent counted
     * in `duration_ns`. `host`, `pid` and `rank` identify the process that the agent measures. */
    PERFTAP_RECORD_INTERVAL = 3,
    /* One counter over the whole window. `name` is the counter's name, and `value` is its total in
     * `duration_ns`. If there is no total, `why` gives the reason. */
    PERFTAP_RECORD_COUNTER = 4,
    /* One region over the whole window. `name` is its name, `frames` is its path, `value` is the number
     * of calls and `duration_ns` is their wall time. */
    PERFTAP_RECORD_REGION = 5,
    /* A warning. `why` describes something that the window could not see. */
    PERFTAP_RECORD_WARNING = 6,
    /* The window ends. `name` is its label, which may have changed since BEGIN, and `duration_ns` is its
     * length. `value` is 1 if the window is complete. */
    PERFTAP_RECORD_END = 7
};

/* One record. The record and its strings, which are UTF-8, are valid only until the call returns. A field
 * that the kind of record does not use is 0 or NULL. */
typedef struct perftap_record {
    uint32_t size;   /* The size of this structure in the perftap that is running. */
    uint32_t kind;   /* One of the PERFTAP_RECORD_ constants. */
    uint32_t window; /* The window's number. */
    uint32_t pid, tid;
    int32_t rank;          /* The rank of the process, or -1 if there is none. */
    uint64_t time_unix_ns; /* The time of a sample, the start of an interval, or else the window's start. */
    uint64_t duration_ns, value;
    const char *host, *name, *why;
    const char *const *frames; /* The names of `frame_count` functions or regions, innermost first. */
    size_t frame_count;
} perftap_record;

/* A plugin defines all four of these functions. Each returns 0 for success. Any other value is an error,
 * and ends the export. */
#pragma GCC visibility push(default)

/* Prepares the plugin. `major` and `minor` are perftap's version of this interface. `output` is the
 * argument of -o, which is "-" by default. */
int perftap_plugin_initialize(uint32_t major, uint32_t minor, const char *output);

/* These receive a batch of records, which is never empty, or a single record. Any kind of record may
 * arrive through either. */
int perftap_plugin_write_records(const perftap_record *const *records, size_t count);
int perftap_plugin_write_record(const perftap_record *record);

/* Ends the export. If perftap_plugin_initialize has succeeded, this is called even after an error. */
int perftap_plugin_finalize(void);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
