//! Every environment variable that carries a setting.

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
pub const FORWARD: &str = "PERFTAP_FORWARD_SHM";
pub const LOG: &str = "PERFTAP_LOG";
pub const LIBRARY_DIR: &str = "PERFTAP_LIBRARY_DIR";
pub const SSH: &str = "PERFTAP_SSH";
pub const DEBUG_DIRS: &str = "PERFTAP_DEBUG_DIRS";
/// Set by perftap alone, for its helpers on other nodes: a site may preload every task, and they are no ranks.
pub const HELPER: &str = "PERFTAP_HELPER";
/// Set by `perftap run` alone; see [`Launch`](super::Launch).
pub const LAUNCH: &str = "PERFTAP_LAUNCH";

/// Set by perftap alone: the seccomp filters under which it has seen `perf_event_open` not to kill.
pub const SECCOMP: &str = "PERFTAP_SECCOMP";

/// AMD's variables, which count where ours are absent. The second is the first's name since ROCm 6.0.
pub(super) const AMD_SEGMENTS: [&str; 2] = ["ROCPROFILER_ENABLE_AMDSYS", "ROCPROFILER_ENABLE_ROCSYS"];
pub(super) const AMD_COUNTERS: &str = "ROCPROFILER_COUNTERS";
pub(super) const AMD_FLUSH: &str = "ROCPROFILER_FLUSH_INTERVAL";
