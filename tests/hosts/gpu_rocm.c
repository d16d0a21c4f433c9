/* A stand-in for both HIP and rocprofiler-sdk 1.0. Its GPU counts 2 of its 3 counters at a time, each in two blocks. */
#define _GNU_SOURCE
#include "gpu_simulated.h"

#include <dlfcn.h>

#ifdef REAL_HEADERS
#include <rocprofiler-sdk/registration.h>
#include <rocprofiler-sdk/rocprofiler.h>
#else
#include "gpu_rocm.h"
#endif

enum { CPU = 11, GPU = 12, MAX_RECORDS = 8192, MAX_CONTEXTS = 8, FAILURE = 1 };
enum function { GET_DEVICE, LAUNCH, COPY, SYNCHRONIZE, FUNCTIONS };

static const char *const function_names[] = {"hipGetDevice", "hipLaunchKernel", "hipMemcpy", "hipDeviceSynchronize"};
static const char *const counter_names[] = {"SQ_WAVES", "GRBM_COUNT", "TCC_HIT_sum"};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static rocprofiler_tool_configure_result_t *tool;
static int is_configuring, has_callback[FUNCTIONS];
/* Context 0 is never started. */
static _Atomic int is_started[MAX_CONTEXTS];
static uint64_t contexts, naming_context, calls_context, tracing_context, counting_context;
static rocprofiler_callback_tracing_cb_t on_symbol, on_call;
static rocprofiler_buffer_tracing_cb_t on_records;
static rocprofiler_dispatch_counting_service_cb_t on_dispatch;
static rocprofiler_dispatch_counting_record_cb_t on_counted;
static rocprofiler_record_header_t headers[MAX_RECORDS], *records[MAX_RECORDS];
static size_t record_count;

/* The machine has been suspended for an hour, so the SDK's clock is that far ahead of the monotonic one. */
static uint64_t stamp(uint64_t ns) { return ns + 3600000000000; }

static rocprofiler_status_t configuring(void) {
    RULE(is_configuring);
    return 0;
}

static rocprofiler_kernel_dispatch_info_t dispatch_of(enum kernel kernel) {
    return (rocprofiler_kernel_dispatch_info_t){.agent_id = {GPU}, .queue_id = {3}, .kernel_id = 100 + kernel};
}

/* The caller holds the lock. */
static void flush(void) {
    rocprofiler_context_id_t context = {tracing_context};
    if (record_count) on_records(context, (rocprofiler_buffer_id_t){1}, records, record_count, NULL, has_fault("dropped"));
    while (record_count)
        free(headers[--record_count].payload);
}

static void add_record(uint32_t kind, const void *record, size_t size) {
    pthread_mutex_lock(&lock);
    headers[record_count] = (rocprofiler_record_header_t){
        .category = ROCPROFILER_BUFFER_CATEGORY_TRACING, .kind = kind, .payload = memcpy(malloc(size), record, size)};
    records[record_count] = &headers[record_count];
    if (++record_count == MAX_RECORDS) flush();
    pthread_mutex_unlock(&lock);
}

/* A configuration has a bit for each counter. Counter N counts 100 N + 100 in a call. */
static void count(const struct work *work, uint64_t configuration) {
    rocprofiler_counter_record_t values[6];
    size_t length = 0;
    for (uint64_t instance = 0; instance < 6; instance++) {
        if (configuration >> instance / 2 & 1)
            values[length++] = (rocprofiler_counter_record_t){.id = instance, .counter_value = 50 * (instance / 2 + 1)};
    }
    rocprofiler_dispatch_counting_service_data_t data = {
        .start_timestamp = stamp(work->start_ns), .end_timestamp = stamp(work->end_ns),
        .dispatch_info = dispatch_of(work->kernel)};
    on_counted(data, values, length, (rocprofiler_user_data_t){0}, NULL);
}

static void complete(const struct work *work) {
    static const uint32_t operations[] = {0, ROCPROFILER_MEMORY_COPY_HOST_TO_DEVICE,
                                          ROCPROFILER_MEMORY_COPY_DEVICE_TO_DEVICE,
                                          ROCPROFILER_MEMORY_COPY_DEVICE_TO_HOST};
    if (work->direction) {
        rocprofiler_buffer_tracing_memory_copy_record_t copy = {
            .operation = operations[work->direction], .correlation_id.internal = work->correlation,
            .start_timestamp = stamp(work->start_ns), .end_timestamp = stamp(work->end_ns), .bytes = work->bytes,
            .src_agent_id = {work->direction == TO_DEVICE ? CPU : GPU},
            .dst_agent_id = {work->direction == TO_HOST ? CPU : GPU}};
        add_record(ROCPROFILER_BUFFER_TRACING_MEMORY_COPY, &copy, sizeof copy);
        return;
    }
    rocprofiler_buffer_tracing_kernel_dispatch_record_t dispatch = {
        .correlation_id.internal = work->correlation, .dispatch_info = dispatch_of(work->kernel),
        .start_timestamp = stamp(work->start_ns), .end_timestamp = stamp(work->end_ns)};
    if (work->record) count(work, (uintptr_t)work->record);
    add_record(ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH, &dispatch, sizeof dispatch);
}

/* Makes one call of HIP, which launches `work` unless that is null. */
static void call(enum function function, struct work *work) {
    int is_reported = is_started[calls_context] && has_callback[function];
    rocprofiler_user_data_t user_data;
    rocprofiler_callback_tracing_record_t record = {
        .kind = ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API, .operation = function,
        .phase = ROCPROFILER_CALLBACK_PHASE_ENTER, .correlation_id.internal = ++last_correlation};
    if (is_reported) on_call(record, &user_data, NULL);
    if (function == LAUNCH && is_started[counting_context]) {
        rocprofiler_counter_config_id_t configuration = {0};
        rocprofiler_dispatch_counting_service_data_t data = {.dispatch_info = dispatch_of(work->kernel)};
        on_dispatch(data, &configuration, &user_data, NULL);
        work->record = (void *)configuration.handle;
    }
    if (work) {
        work->correlation = record.correlation_id.internal;
        work->is_traced = is_started[tracing_context] && !has_fault("silent");
        submit(*work);
    }
    if (function != LAUNCH) wait_for_queue();
    record.phase = ROCPROFILER_CALLBACK_PHASE_EXIT;
    if (is_reported) on_call(record, &user_data, NULL);
}

static void finalize_tool(void) { tool->finalize(tool->tool_data); }

void device_open(void) {
    open_driver();
    /* A runtime that finds this symbol loads the SDK, and aborts where that is missing. */
    RULE(!dlsym(RTLD_DEFAULT, "rocprofiler_configure"));
    if (!getenv("ROCP_TOOL_LIBRARIES")) return;
    rocprofiler_tool_configure_result_t *(*configure)(uint32_t, const char *, uint32_t, rocprofiler_client_id_t *) =
        dlsym(dlopen(getenv("ROCP_TOOL_LIBRARIES"), RTLD_LAZY), "rocprofiler_configure");
    RULE(configure);
    tool = configure(has_fault("version") ? 500 : 10000, "1.0.0", 0, &(rocprofiler_client_id_t){0});
    if (!tool) return;
    is_configuring = 1;
    RULE(tool->size == sizeof *tool && !tool->initialize(NULL, tool->tool_data));
    is_configuring = 0;
    atexit(finalize_tool);
    for (enum kernel kernel = 0; kernel < KERNELS && is_started[naming_context]; kernel++) {
        char name[99];
        snprintf(name, sizeof name, "%s.kd", kernel == LONG ? "_Z11long_kernelPj" : kernel_names[kernel]);
        rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t symbol = {
            .kernel_id = dispatch_of(kernel).kernel_id, .kernel_name = name};
        rocprofiler_callback_tracing_record_t record = {
            .kind = ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT, .phase = ROCPROFILER_CALLBACK_PHASE_LOAD,
            .operation = ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER, .payload = &symbol};
        on_symbol(record, NULL, NULL);
    }
}

void device_launch(enum kernel kernel) { call(LAUNCH, &(struct work){.kernel = kernel}); }

void device_synchronize(void) { call(SYNCHRONIZE, NULL); }

void device_copy(size_t bytes) {
    for (enum direction direction = TO_DEVICE; direction <= TO_HOST; direction++, bytes /= 2)
        call(COPY, &(struct work){.direction = direction, .bytes = bytes});
}

rocprofiler_status_t rocprofiler_get_version(uint32_t *major, uint32_t *minor, uint32_t *patch) {
    if (minor) *minor = 0;
    if (patch) *patch = 0;
    *major = 1;
    return 0;
}

rocprofiler_status_t rocprofiler_get_timestamp(uint64_t *time) {
    *time = stamp(read_ns(CLOCK_MONOTONIC));
    return 0;
}

rocprofiler_status_t rocprofiler_create_context(rocprofiler_context_id_t *context) {
    context->handle = ++contexts;
    return configuring();
}

rocprofiler_status_t rocprofiler_start_context(rocprofiler_context_id_t context) {
    is_started[context.handle] = 1;
    use_driver();
    return 0;
}

rocprofiler_status_t rocprofiler_stop_context(rocprofiler_context_id_t context) {
    is_started[context.handle] = 0;
    use_driver();
    return 0;
}

rocprofiler_status_t rocprofiler_create_buffer(rocprofiler_context_id_t, size_t size, size_t watermark,
                                               rocprofiler_buffer_policy_t policy,
                                               rocprofiler_buffer_tracing_cb_t callback, void *,
                                               rocprofiler_buffer_id_t *buffer) {
    /* The other policy would block the job. */
    RULE(watermark <= size && policy == ROCPROFILER_BUFFER_POLICY_DISCARD);
    on_records = callback;
    buffer->handle = 1;
    return configuring();
}

rocprofiler_status_t rocprofiler_flush_buffer(rocprofiler_buffer_id_t) {
    while (has_fault("hang") && access("resume", F_OK))
        usleep(10000);
    pthread_mutex_lock(&lock);
    flush();
    pthread_mutex_unlock(&lock);
    use_driver();
    return 0;
}

rocprofiler_status_t rocprofiler_configure_buffer_tracing_service(rocprofiler_context_id_t context,
                                                                  rocprofiler_buffer_tracing_kind_t kind,
                                                                  const int32_t *, size_t, rocprofiler_buffer_id_t) {
    RULE(kind == ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH || kind == ROCPROFILER_BUFFER_TRACING_MEMORY_COPY);
    tracing_context = context.handle;
    return configuring();
}

rocprofiler_status_t rocprofiler_configure_callback_tracing_service(rocprofiler_context_id_t context,
                                                                    rocprofiler_callback_tracing_kind_t kind,
                                                                    const int32_t *operations, size_t length,
                                                                    rocprofiler_callback_tracing_cb_t callback,
                                                                    void *) {
    if (kind == ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT) {
        RULE(length == 1 && *operations == ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER);
        naming_context = context.handle;
        on_symbol = callback;
        return configuring();
    }
    RULE(kind == ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API);
    while (length)
        has_callback[operations[--length]] = 1;
    calls_context = context.handle;
    on_call = callback;
    return configuring();
}

rocprofiler_status_t rocprofiler_query_callback_tracing_kind_operation_name(rocprofiler_callback_tracing_kind_t,
                                                                            int32_t operation, const char **name,
                                                                            uint64_t *) {
    return operation < FUNCTIONS ? (*name = function_names[operation], 0) : FAILURE;
}

rocprofiler_status_t rocprofiler_query_available_agents(rocprofiler_agent_version_t version,
                                                        rocprofiler_query_available_agents_cb_t visit, size_t size,
                                                        void *data) {
    static const rocprofiler_agent_v0_t cpu = {.id = {CPU}, .type = ROCPROFILER_AGENT_TYPE_CPU, .name = "CPU"};
    static const rocprofiler_agent_v0_t gpu = {.id = {GPU}, .type = ROCPROFILER_AGENT_TYPE_GPU, .gpu_id = 4242,
                                               .location_id = 0x3b00, .name = "gfx942", .product_name = "Stand-in"};
    RULE(version == ROCPROFILER_AGENT_INFO_VERSION_0 && size <= sizeof gpu);
    return visit(version, (const void *[]){&cpu, &gpu}, 2, data);
}

rocprofiler_status_t rocprofiler_configure_callback_dispatch_counting_service(
    rocprofiler_context_id_t context, rocprofiler_dispatch_counting_service_cb_t dispatch, void *,
    rocprofiler_dispatch_counting_record_cb_t counted, void *) {
    counting_context = context.handle;
    on_dispatch = dispatch;
    on_counted = counted;
    return configuring();
}

rocprofiler_status_t rocprofiler_iterate_agent_supported_counters(rocprofiler_agent_id_t agent,
                                                                  rocprofiler_available_counters_cb_t visit,
                                                                  void *data) {
    return visit(agent, (rocprofiler_counter_id_t[]){{0}, {1}, {2}}, 3, data);
}

rocprofiler_status_t rocprofiler_query_counter_info(rocprofiler_counter_id_t counter,
                                                    rocprofiler_counter_info_version_id_t version, void *info) {
    RULE(version == ROCPROFILER_COUNTER_INFO_VERSION_0);
    *(rocprofiler_counter_info_v0_t *)info =
        (rocprofiler_counter_info_v0_t){.id = counter, .name = counter_names[counter.handle]};
    return 0;
}

rocprofiler_status_t rocprofiler_query_record_counter_id(uint64_t instance, rocprofiler_counter_id_t *counter) {
    counter->handle = instance / 2;
    return 0;
}

rocprofiler_status_t rocprofiler_create_counter_config(rocprofiler_agent_id_t, rocprofiler_counter_id_t *counters,
                                                       size_t length, rocprofiler_counter_config_id_t *configuration) {
    if (length > 2) return FAILURE;
    for (configuration->handle = 0; length; length--)
        configuration->handle |= 1 << counters[length - 1].handle;
    return 0;
}
