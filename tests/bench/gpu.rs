//! Measures what tracing adds to a launch, and what a million kernels cost, on PoCL.

use std::fs;

use perftap_tests::*;

use crate::figures::{milliseconds, spread};

const ROUNDS: usize = 21;
const KERNELS: u64 = 1_000_000;

fn launch_ns(job: &mut Job) -> f64 {
    job.ask("empty 20000").parse().unwrap()
}

/// PoCL's worker shares the job's one CPU, at the lowest priority, so that it cannot disturb a burst of launches.
fn start(lab: &Lab, launcher: &str) -> Job {
    let (variables, program) = Runtime::OpenCl.job();
    let mut job =
        lab.spawn(&format!("{variables} POCL_MAX_PTHREAD_COUNT=1 UNPROFILED=1 exec {launcher} {program}"));
    job.expect("ready");
    for tid in job.threads() {
        let name = fs::read_to_string(format!("/proc/{}/task/{tid}/comm", job.pid)).unwrap();
        if !name.starts_with("perftap") {
            lab.sh(&format!("taskset -p -c 0 {tid}"));
        }
        if !name.starts_with("perftap") && tid != job.pid {
            lab.sh(&format!("chrt --idle -p 0 {tid}"));
        }
    }
    job
}

pub fn launch() {
    let lab = Lab::new();
    let (mut plain, mut traced) = (start(&lab, ""), start(&lab, "perftap run --gpu --"));
    let mut rounds: [Vec<f64>; 3] = Default::default();
    for _ in 0..ROUNDS {
        let (bare_ns, outside_ns) = (launch_ns(&mut plain), launch_ns(&mut traced));
        lab.start("");
        let inside_ns = launch_ns(&mut traced);
        assert_eq!(lab.stop().kernel_calls("empty_kernel"), 20_000);
        for (values, value) in rounds.iter_mut().zip([bare_ns, outside_ns - bare_ns, inside_ns - bare_ns]) {
            values.push(value);
        }
    }
    let [bare, outside, inside] = rounds.map(|values| spread(values, 0));
    println!(
        "  a bare launch: {bare} ns\n  added outside a window: {outside} ns\n  added in one: {inside} ns"
    );
}

pub fn million() {
    for kernels in [KERNELS, 4 * KERNELS] {
        let lab = Lab::new();
        let mut job = Runtime::OpenCl.run(&lab, "UNPROFILED=1", "--gpu");
        let before_kib = Footprint::of(job.pid).peak_kib;
        lab.start("");
        let run_ms = milliseconds(|| drop(job.ask(&format!("empty {kernels}"))));
        let stop_ms = milliseconds(|| drop(lab.sh("perftap stop")));
        let grown = (Footprint::of(job.pid).peak_kib - before_kib) / 1024;
        let bytes: u64 =
            lab.sh(&format!("cat {}/*/* | wc -c", lab.output().display())).out.trim().parse().unwrap();
        let peak = "import resource, subprocess; subprocess.run([\"perftap\", \"report\"], capture_output=True); \
                    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024)";
        let mebibytes = lab.sh(&format!("python3 -c '{peak}'")).out;
        assert_eq!(lab.report()[0].kernel_calls("empty_kernel"), kernels);
        println!(
            "  {kernels} kernels in {run_ms:.0} ms: {:.1} bytes each, samples included; the job grew by {grown} MiB; the \
             summary came after {stop_ms:.0} ms, and needs {} MiB",
            bytes as f64 / kernels as f64,
            mebibytes.trim()
        );
    }
}
