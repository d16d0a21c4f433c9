/* An output plugin that writes a line for each window, with its counters and its number of samples.
 *
 *     cc -shared -fPIC -I "$(perftap lib-path --include-dir)" plugin.c -o plugin.so
 *     perftap export DIR --plugin plugin.so --follow
 */
#include <inttypes.h>
#include <perftap_plugin.h>
#include <stdio.h>
#include <string.h>

static FILE *out;
static uint64_t samples; /* The number of samples in the current window so far. */

int perftap_plugin_initialize(uint32_t major, uint32_t minor, const char *output) {
    (void)minor;
    if (major != PERFTAP_PLUGIN_VERSION_MAJOR) return PERFTAP_PLUGIN_WRONG_VERSION;
    out = strcmp(output, "-") == 0 ? stdout : fopen(output, "w");
    return out ? 0 : 1;
}

int perftap_plugin_write_record(const perftap_record *record) {
    switch (record->kind) {
    case PERFTAP_RECORD_BEGIN:
        samples = 0;
        fprintf(out, "window=%" PRIu32, record->window);
        break;
    case PERFTAP_RECORD_SAMPLE:
        samples++;
        break;
    case PERFTAP_RECORD_COUNTER:
        /* A counter that was not measured has a reason instead of a value. */
        if (!record->why) fprintf(out, " %s=%" PRIu64, record->name, record->value);
        break;
    case PERFTAP_RECORD_END:
        if (samples) fprintf(out, " samples=%" PRIu64, samples);
        fputc('\n', out);
        /* With --follow, the next window may be a long time coming. */
        return fflush(out) != 0;
    }
    return 0;
}

int perftap_plugin_write_records(const perftap_record *const *records, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (perftap_plugin_write_record(records[i])) return 1;
    return 0;
}

int perftap_plugin_finalize(void) {
    if (out == stdout) return fflush(out) != 0;
    return fclose(out) != 0;
}
