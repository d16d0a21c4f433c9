//! What a launcher does for GPUs.
//!
//! | module | job |
//! |---|---|
//! | [`injection`] | Has the job's runtimes load the tracers, for `--gpu` |
//! | [`monitor`] | The process that reads the figures of the node's GPUs for a session's agents |
//! | `nvml`, `amdgpu` | Read those figures from NVIDIA's library and from sysfs |
//! | `devices`, `reading` | Join those two; what both of them give |
//! | [`trial`] | Tries a vendor's library in a process of its own, which may crash or hang |
//! | [`checks`] | The lines of `perftap doctor` |

mod amdgpu;
pub mod checks;
mod devices;
pub mod injection;
pub mod monitor;
mod nvml;
mod reading;
pub mod trial;
