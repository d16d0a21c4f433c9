//! Says what a runtime's function does. CUDA's and HIP's are known by their names, since each release adds variants.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It launches one kernel, or a graph of many.
    Launch,
    /// It launches a copy or a fill, and may return before that has ended.
    Copy,
    BlockingCopy,
    Wait,
    /// Between these two, launches go into a graph and not to a device.
    BeginCapture,
    EndCapture,
    /// It can take a while, as an allocation can.
    Other,
}

impl Role {
    /// Keeps the number of streams that are being captured, after a call of this role.
    pub fn count_capture(self, captures: &AtomicU32, has_succeeded: bool) {
        match self {
            Self::BeginCapture if has_succeeded => _ = captures.fetch_add(1, Relaxed),
            // A capture that has failed ends too, and one may have begun before the trace.
            Self::EndCapture => _ = captures.fetch_update(Relaxed, Relaxed, |open| open.checked_sub(1)),
            _ => {}
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Function {
    pub name: &'static str,
    pub role: Role,
}

/// The other functions that are timed have one of these in their names. A framework calls those that only get or set
/// something ten times for each launch, and timing them would cost more than they do.
const SLOW_CALLS: [&str; 19] = [
    "Alloc",
    "Malloc",
    "Free",
    "HostRegister",
    "HostUnregister",
    "MemCreate",
    "MemMap",
    "MemUnmap",
    "MemRelease",
    "Prefetch",
    "ModuleLoad",
    "LibraryLoad",
    "GraphInstantiate",
    "GraphUpload",
    "GraphExecUpdate",
    "LaunchHostFunc",
    "EventRecord",
    "StreamWaitEvent",
    "StreamCreate",
];

impl Function {
    /// Returns `None` for a function that is not worth timing. The name is leaked.
    pub fn of_vendor(name: &str) -> Option<Self> {
        let name = without_versions(name);
        let has = |part: &str| name.contains(part);
        let role = if has("Node") || has("Get") || has("Attribute") {
            return None;
        } else if has("BeginCapture") {
            Role::BeginCapture
        } else if has("EndCapture") {
            Role::EndCapture
        } else if SLOW_CALLS.into_iter().any(has) {
            Role::Other
        } else if has("Launch") {
            Role::Launch
        } else if has("Memcpy") && !has("Async") {
            Role::BlockingCopy
        } else if has("Memcpy") || has("Memset") {
            Role::Copy
        } else if has("Synchronize") {
            Role::Wait
        } else {
            return None;
        };
        Some(Self { name: String::leak(name.into()), role })
    }
}

/// Returns the name that a programmer writes, such as `cuMemcpyHtoD` for `cuMemcpyHtoD_v2_ptds`.
fn without_versions(name: &str) -> &str {
    name.trim_start_matches('_').split('_').next().unwrap_or(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn knows_the_variants_of_each_function() {
        for (name, expected) in [
            ("__cudaLaunchKernel_ptsz_v13000", Some(("cudaLaunchKernel", Role::Launch))),
            ("cuGraphLaunch", Some(("cuGraphLaunch", Role::Launch))),
            ("hipExtModuleLaunchKernel", Some(("hipExtModuleLaunchKernel", Role::Launch))),
            ("cudaLaunchHostFunc_v10000", Some(("cudaLaunchHostFunc", Role::Other))),
            ("cuMemcpyHtoD_v2_ptds", Some(("cuMemcpyHtoD", Role::BlockingCopy))),
            ("cudaMemcpy2DAsync_v3020", Some(("cudaMemcpy2DAsync", Role::Copy))),
            ("cuCtxSynchronize_v2", Some(("cuCtxSynchronize", Role::Wait))),
            ("cudaGraphAddMemcpyNode_v10000", None),
            ("cudaGetDevice_v3020", None),
        ] {
            assert_eq!(Function::of_vendor(name).map(|function| (function.name, function.role)), expected);
        }
    }
}
