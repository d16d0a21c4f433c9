//! The name of every environment variable that carries a setting.

pub const PREFIX: &str = "PERFTAP_";
pub const SESSION: &str = "PERFTAP_SESSION";
pub const SHM: &str = "PERFTAP_SHM";
pub const OUTPUT: &str = "PERFTAP_OUTPUT";
pub const POLL: &str = "PERFTAP_POLL";
pub const FLUSH: &str = "PERFTAP_FLUSH";
pub const EVENTS: &str = "PERFTAP_EVENTS";
pub const FREQUENCY: &str = "PERFTAP_FREQUENCY";
pub const PERIOD: &str = "PERFTAP_PERIOD";
pub const SAMPLE_EVENT: &str = "PERFTAP_SAMPLE_EVENT";
pub const STACK_SIZE: &str = "PERFTAP_STACK_SIZE";
pub const METRICS: &str = "PERFTAP_METRICS";
pub const CPUS: &str = "PERFTAP_CPUS";
pub const OFF_CPU: &str = "PERFTAP_OFF_CPU";
pub const RINGS: &str = "PERFTAP_RINGS";
pub const FORWARD: &str = "PERFTAP_FORWARD_SHM";
pub const LOG: &str = "PERFTAP_LOG";
pub const LIBRARY_DIR: &str = "PERFTAP_LIBRARY_DIR";
pub const SSH: &str = "PERFTAP_SSH";
pub const DEBUG_DIRS: &str = "PERFTAP_DEBUG_DIRS";
/// The path of the CUPTI library to load into a job that has none.
pub const CUPTI: &str = "PERFTAP_CUPTI";
/// Only perftap sets this, to mark its helpers on other nodes. A site may preload the agent into every
/// task, and the helpers are not ranks.
pub const HELPER: &str = "PERFTAP_HELPER";
/// Only `perftap run` sets this. Its value is a [`Launch`](super::Launch).
pub const LAUNCH: &str = "PERFTAP_LAUNCH";

/// Only perftap sets this. It names the seccomp filters under which `perf_event_open` was seen not to kill.
pub const SECCOMP: &str = "PERFTAP_SECCOMP";

/// Only perftap sets this, if the filters that [`SECCOMP`] names do not kill for reading Python's frames either.
pub const SECCOMP_SPARES_READERS: &str = "PERFTAP_SECCOMP_SPARES_READERS";

/// Only perftap sets this, if the command that it launches is going to run Python.
pub const EXPECTS_PYTHON: &str = "PERFTAP_EXPECTS_PYTHON";

/// Only perftap sets these. The first is present with `--gpu`, and the next two are the other fields of a
/// [`GpuSpec`](crate::spec::GpuSpec). The last has the [sets of a GPU's counters](crate::gpu::counter_sets).
pub const GPU: &str = "PERFTAP_GPU";
pub const GPU_OBSTACLES: &str = "PERFTAP_GPU_OBSTACLES";
pub const GPU_MONITOR: &str = "PERFTAP_GPU_MONITOR";
pub const GPU_COUNTERS: &str = "PERFTAP_GPU_COUNTERS";

/// Only perftap sets this. It repeats [`EVENTS`] with their scales, which a program that embeds the first
/// release would refuse there.
pub(super) const SCALED_EVENTS: &str = "PERFTAP_SCALED_EVENTS";

/// AMD's variables apply where ours are not set. The second of these has replaced the first since ROCm 6.0.
pub(super) const AMD_SEGMENTS: [&str; 2] = ["ROCPROFILER_ENABLE_AMDSYS", "ROCPROFILER_ENABLE_ROCSYS"];
pub(super) const AMD_COUNTERS: &str = "ROCPROFILER_COUNTERS";
pub(super) const AMD_FLUSH: &str = "ROCPROFILER_FLUSH_INTERVAL";
