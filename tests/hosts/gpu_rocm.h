/* The layouts and values of rocprofiler-sdk 1.0 that gpu_rocm.c uses, under the SDK's names. Bytes stand for the fields
 * that it does not use. To check them, compile gpu_rocm.c with -DREAL_HEADERS and the SDK's headers, and test that. */
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint64_t handle;
} rocprofiler_context_id_t, rocprofiler_buffer_id_t, rocprofiler_agent_id_t, rocprofiler_queue_id_t,
    rocprofiler_counter_id_t, rocprofiler_counter_config_id_t;

typedef uint64_t rocprofiler_user_data_t;
typedef uint32_t rocprofiler_status_t, rocprofiler_buffer_policy_t, rocprofiler_buffer_tracing_kind_t,
    rocprofiler_callback_tracing_kind_t, rocprofiler_agent_version_t, rocprofiler_counter_info_version_id_t;

enum {
    ROCPROFILER_CALLBACK_TRACING_HIP_RUNTIME_API = 5,
    ROCPROFILER_CALLBACK_TRACING_CODE_OBJECT = 10,
    ROCPROFILER_CODE_OBJECT_DEVICE_KERNEL_SYMBOL_REGISTER = 2,
    ROCPROFILER_CALLBACK_PHASE_ENTER = 1,
    ROCPROFILER_CALLBACK_PHASE_LOAD = 1,
    ROCPROFILER_CALLBACK_PHASE_EXIT = 2,
    ROCPROFILER_BUFFER_CATEGORY_TRACING = 1,
    ROCPROFILER_BUFFER_TRACING_MEMORY_COPY = 10,
    ROCPROFILER_BUFFER_TRACING_KERNEL_DISPATCH = 11,
    ROCPROFILER_MEMORY_COPY_HOST_TO_DEVICE = 2,
    ROCPROFILER_MEMORY_COPY_DEVICE_TO_HOST = 3,
    ROCPROFILER_MEMORY_COPY_DEVICE_TO_DEVICE = 4,
    ROCPROFILER_BUFFER_POLICY_DISCARD = 1,
    ROCPROFILER_AGENT_INFO_VERSION_0 = 1,
    ROCPROFILER_AGENT_TYPE_CPU = 1,
    ROCPROFILER_AGENT_TYPE_GPU = 2,
    ROCPROFILER_COUNTER_INFO_VERSION_0 = 1,
};

struct correlation {
    uint64_t internal, external;
};

typedef struct {
    size_t size;
    const char *name;
    uint32_t handle;
} rocprofiler_client_id_t;

typedef struct {
    size_t size;
    int (*initialize)(void (*)(rocprofiler_client_id_t), void *);
    void (*finalize)(void *);
    void *tool_data;
} rocprofiler_tool_configure_result_t;

typedef struct {
    char context_and_thread[16];
    struct correlation correlation_id;
    char ancestor[8];
    uint32_t kind, operation, phase;
    void *payload;
} rocprofiler_callback_tracing_record_t;

typedef struct {
    uint64_t size, kernel_id, code_object_id;
    const char *kernel_name;
} rocprofiler_callback_tracing_code_object_kernel_symbol_register_data_t;

typedef struct {
    uint32_t category, kind;
    void *payload;
} rocprofiler_record_header_t;

typedef struct {
    uint64_t size;
    rocprofiler_agent_id_t agent_id;
    rocprofiler_queue_id_t queue_id;
    uint64_t kernel_id;
    char rest[96];
} rocprofiler_kernel_dispatch_info_t;

typedef struct {
    uint64_t size;
    uint32_t kind, operation;
    struct correlation correlation_id;
    uint64_t thread_id, start_timestamp, end_timestamp;
    rocprofiler_kernel_dispatch_info_t dispatch_info;
} rocprofiler_buffer_tracing_kernel_dispatch_record_t;

typedef struct {
    uint64_t size;
    uint32_t kind, operation;
    struct correlation correlation_id;
    uint64_t thread_id, start_timestamp, end_timestamp;
    rocprofiler_agent_id_t dst_agent_id, src_agent_id;
    uint64_t bytes;
    char addresses[16];
} rocprofiler_buffer_tracing_memory_copy_record_t;

typedef struct {
    uint64_t size;
    struct correlation correlation_id;
    uint64_t start_timestamp, end_timestamp;
    rocprofiler_kernel_dispatch_info_t dispatch_info;
} rocprofiler_dispatch_counting_service_data_t;

typedef struct {
    uint64_t id;
    double counter_value;
    char rest[24];
} rocprofiler_counter_record_t;

typedef struct {
    rocprofiler_counter_id_t id;
    const char *name;
    char rest[32];
} rocprofiler_counter_info_v0_t;

typedef struct {
    uint64_t size;
    rocprofiler_agent_id_t id;
    uint32_t type;
    char topology[88];
    uint32_t location_id, domain;
    char properties[76];
    uint64_t gpu_id;
    char dimensions_and_links[48];
    const char *name, *vendor_name, *product_name;
    char rest[40];
} rocprofiler_agent_v0_t;

typedef void (*rocprofiler_callback_tracing_cb_t)(rocprofiler_callback_tracing_record_t, rocprofiler_user_data_t *,
                                                  void *);
typedef void (*rocprofiler_buffer_tracing_cb_t)(rocprofiler_context_id_t, rocprofiler_buffer_id_t,
                                                rocprofiler_record_header_t **, size_t, void *, uint64_t);
typedef void (*rocprofiler_dispatch_counting_service_cb_t)(rocprofiler_dispatch_counting_service_data_t,
                                                           rocprofiler_counter_config_id_t *,
                                                           rocprofiler_user_data_t *, void *);
typedef void (*rocprofiler_dispatch_counting_record_cb_t)(rocprofiler_dispatch_counting_service_data_t,
                                                          rocprofiler_counter_record_t *, size_t,
                                                          rocprofiler_user_data_t, void *);
typedef rocprofiler_status_t (*rocprofiler_query_available_agents_cb_t)(rocprofiler_agent_version_t, const void **,
                                                                        size_t, void *);
typedef rocprofiler_status_t (*rocprofiler_available_counters_cb_t)(rocprofiler_agent_id_t, rocprofiler_counter_id_t *,
                                                                    size_t, void *);
