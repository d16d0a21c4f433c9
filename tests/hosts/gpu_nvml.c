/* A stand-in for NVML, compiled with NVIDIA's header. Its one GPU is 40% busy, holds 3 GiB, draws 250 W, and is
 * throttled for a tenth of the time. It has a fault while the last directory of LD_LIBRARY_PATH has a file of that
 * name, since no other variable reaches the monitor. */
#include <nvml.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static int has_fault(const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", strrchr(getenv("LD_LIBRARY_PATH"), ':') + 1, name);
    return !access(path, F_OK);
}

static unsigned long long now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

nvmlReturn_t nvmlInit(void) { return has_fault("mismatch") ? NVML_ERROR_LIB_RM_VERSION_MISMATCH : NVML_SUCCESS; }

nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) {
    *count = 2;
    return NVML_SUCCESS;
}

/* The job may not open the first of the two. */
nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
    *device = (nvmlDevice_t)"device";
    return index == 0 ? NVML_ERROR_NO_PERMISSION : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t, char *name, unsigned size) {
    snprintf(name, size, "Stand-in");
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo(nvmlDevice_t, nvmlPciInfo_t *pci) {
    *pci = (nvmlPciInfo_t){.bus = 0x3b};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t, nvmlUtilization_t *rates) {
    while (has_fault("hang"))
        usleep(10000);
    *rates = (nvmlUtilization_t){.gpu = 40, .memory = 7};
    return has_fault("mig") ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    *memory = (nvmlMemory_v2_t){.total = 8ull << 30, .reserved = 1 << 30, .free = 4ull << 30, .used = 3ull << 30};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t, unsigned long long *millijoules) {
    *millijoules = now_ns() / 4000;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t, unsigned *milliwatts) {
    *milliwatts = 250000;
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetViolationStatus(nvmlDevice_t, nvmlPerfPolicyType_t limit, nvmlViolationTime_t *time) {
    *time = (nvmlViolationTime_t){.referenceTime = now_ns() / 1000,
                                  .violationTime = limit == NVML_PERF_POLICY_POWER ? now_ns() / 10 : 0};
    return NVML_SUCCESS;
}
