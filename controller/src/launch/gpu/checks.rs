//! Says, for `perftap doctor`, which GPU runtimes can be traced here, and which hardware each back end has met.

use super::injection;
use super::trial::{self, Trial};
use crate::output::checks::Check;
use crate::support::shared_library::{self, GPU_LIBRARY, GPU_VALIDATOR};

/// `docs/gpu.md` says the same.
const CUDA_VALIDATION: &str = "it is tested with CUDA 13.0 on an H100 and an H200, and on no other GPU";
const ROCM_VALIDATION: &str = "it has met only a stand-in, and is untested on real hardware";
const OPENCL_VALIDATION: &str = "it is tested on PoCL and on an NVIDIA H100, and on no other GPU";
const FIGURES_VALIDATION: &str = "they are tested on an H100 and an H200, and untested on AMD's GPUs";

pub fn run_all() -> Vec<Check> {
    let library = shared_library::unpack().ok();
    let beside = |name| library.as_ref().map(|library| library.with_file_name(name));
    let rocm = injection::find_rocm_sdk().and_then(|sdk| sdk.ok_or("there is no AMD GPU".into()));
    let outcomes = [
        ("--gpu on CUDA", trial::run(Trial::Cuda, None), CUDA_VALIDATION),
        ("--gpu on ROCm", rocm.map(|sdk| format!("through {}", sdk.display())), ROCM_VALIDATION),
        ("--gpu on OpenCL", trial::run(Trial::OpenCl, beside(GPU_LIBRARY).as_deref()), OPENCL_VALIDATION),
        ("GPU figures", trial::run(Trial::Figures, None), FIGURES_VALIDATION),
    ];
    let mut checks = Vec::new();
    for (name, outcome, validation) in outcomes {
        let works = outcome.is_ok();
        checks.push(Check {
            name,
            works,
            detail: format!("{}; {validation}", outcome.unwrap_or_else(|why| why)),
        });
    }
    if let Some(script) = beside(GPU_VALIDATOR).filter(|_| checks[..3].iter().any(|check| check.works)) {
        let detail =
            format!("`python3 {}` compares --gpu with the framework's own profiler", script.display());
        checks.push(Check { name: "GPU validation", works: true, detail });
    }
    checks
}
