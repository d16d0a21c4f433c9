//! Windows on GPU jobs. OpenCL is real, on PoCL. CUDA and ROCm are stand-ins, and `validate_gpu.py` is for real ones.

use perftap_tests::*;

mod answers;
mod faults;
mod figures;
mod lifetimes;
mod programs;
mod rocm;
mod views;

/// Asserts that the window has exactly that many of the job's steps, with the times that the job has measured.
fn assert_has_steps(window: &Window, job: &mut Job, steps: u64) {
    for (kernel, truth_ns) in ["short_kernel", "long_kernel"].into_iter().zip(job.ask("times").split(' ')) {
        assert_eq!(window.kernel_calls(kernel), steps, "{}", window.warnings());
        assert_near(window.kernel_ns(kernel), truth_ns.parse().unwrap(), 0.01);
    }
}
