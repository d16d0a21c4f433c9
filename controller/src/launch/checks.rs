//! Tries everything that a session needs, as this user on this machine, for `perftap doctor`.

use std::io::Write;

use anyhow::Result;
use perftap_agent::probe::{self, Measurable, Rings};
use perftap_common::cpus::Cpus;
use perftap_common::event;
use perftap_common::name::SHM_DIRECTORY;
use perftap_common::recording::frame::{Counter, Source};
use perftap_common::spec::Spec;

use super::gpu;
use crate::output::checks::Check;
use crate::recording::symbols;
use crate::session::libpfm;
use crate::support::{shared_library, units};

/// The name of the only check without which there can be no session at all.
pub const ESSENTIAL_CHECK: &str = "sessions";

/// More than a session's board and command word take.
const SESSION_BYTES: usize = 128 * 1024;

/// Runs every check.
///
/// # Safety
///
/// The process must have only one thread, since it forks to probe the kernel.
pub unsafe fn run_all() -> Result<Vec<Check>> {
    let counters = event::parse_list("task-clock,page-faults:k,instructions,mem:0x1000:w")?;
    let measurable = probe::measurable(&Spec { counters, ..Spec::default() });
    let [software, kernel, hardware, breakpoint] = [0, 1, 2, 3].map(|index| &measurable.counters[index]);
    let obstacle_to_reading = probe::obstacle_to_reading_memory();
    let mut checks = vec![
        check_shared_memory(),
        // SAFETY: The caller guarantees that the process has only one thread.
        unsafe { check_preloading() },
        check_procfs(),
        check_counter("software counters", software, "task-clock, page-faults and the like"),
        check_counter("hardware counters", hardware, "cycles, instructions and the like"),
        check_nmi_watchdog(hardware),
        check_counter("breakpoints", breakpoint, "mem:ADDRESS:w"),
        check_sampling(&measurable),
        check(
            "Python",
            obstacle_to_reading.as_ref().map_or(Ok("functions and lines, also when attached"), Err),
        ),
        check(
            "blocked stacks",
            obstacle_to_reading.as_ref().map_or(Ok("`dump` and --off-cpu, also when attached"), Err),
        ),
        check_counter("kernel code", kernel, "counted and sampled"),
        check("whole CPUs", probe::check_cpus(&Cpus::Online).map(|()| "-a and -C")),
        check_libpfm(),
        check(
            "kernel names",
            symbols::kernel::check_kallsyms_access().map(|()| "/proc/kallsyms is readable"),
        ),
    ];
    checks.extend(gpu::checks::run_all());
    Ok(checks)
}

/// Returns the check `name`, which says either what works or why it does not.
fn check(name: &'static str, outcome: Result<impl ToString, impl ToString>) -> Check {
    match outcome {
        Ok(detail) => Check { name, works: true, detail: detail.to_string() },
        Err(reason) => Check { name, works: false, detail: reason.to_string() },
    }
}

fn check_counter(name: &'static str, counter: &Counter, detail: &str) -> Check {
    check(name, counter.source.as_ref().map(|_| detail).map_err(|missing| &missing.why))
}

fn check_nmi_watchdog(hardware: &Counter) -> Check {
    let outcome = match (&hardware.source, probe::nmi_watchdog()) {
        (Err(_), _) => Err("this user has no hardware counters"),
        (Ok(_), Some(why)) => Err(why),
        (Ok(_), None) => Ok("no NMI watchdog holds a counter"),
    };
    check("whole PMU", outcome)
}

fn check_sampling(measurable: &Measurable) -> Check {
    let source = measurable.sampling.as_ref().map(|sampling| &sampling.source);
    let outcome = match (source, &measurable.rings) {
        (Some(Err(missing)), _) | (_, Some(Err(missing))) => Err(&missing.why),
        (source, rings) => {
            let levels = if source == Some(&Ok(Source::Perf)) { "user and kernel" } else { "user" };
            let buffers = match rings {
                Some(Ok(Rings::OfCpus { cpus, bytes_each })) => {
                    format!(", with a buffer of {} on each of {cpus} CPUs", units::bytes(*bytes_each as u64))
                }
                Some(Ok(Rings::OfThreads { budget })) => {
                    format!(
                        ", with a buffer for each thread, of up to {} in all",
                        units::bytes(*budget as u64)
                    )
                }
                _ => String::new(),
            };
            Ok(format!("{levels} code{buffers}"))
        }
    };
    check("sampling", outcome)
}

fn check_shared_memory() -> Check {
    let outcome = match tempfile::tempfile_in(SHM_DIRECTORY)
        .and_then(|mut file| file.write_all(&[0; SESSION_BYTES]))
    {
        Ok(()) => Ok(format!("{SHM_DIRECTORY} has room")),
        Err(error) => Err(format!(
            "cannot write to {SHM_DIRECTORY}: {error}; mount a tmpfs there, or make room with `perftap clean`"
        )),
    };
    check(ESSENTIAL_CHECK, outcome)
}

/// # Safety
///
/// The process must have only one thread.
unsafe fn check_preloading() -> Check {
    let name = "preloading";
    // SAFETY: The caller guarantees that the process has only one thread.
    if !unsafe { probe::can_isolate_thread() } {
        let detail =
            "both close_range and unshare are refused, so `run` measures from outside; allow either one";
        return Check { name, works: false, detail: detail.into() };
    }
    check(name, shared_library::unpack().map(|path| path.display().to_string()))
}

fn check_procfs() -> Check {
    let outcome = match (std::fs::read("/proc/self/stat"), std::fs::read("/proc/self/io")) {
        (Ok(_), Ok(_)) => Ok("user and system time, memory and I/O"),
        (Ok(_), Err(_)) => {
            Err("time and memory, but no I/O; the kernel needs CONFIG_TASK_IO_ACCOUNTING".into())
        }
        (Err(error), _) => Err(format!("cannot read /proc: {error}; mount it")),
    };
    check("procfs figures", outcome)
}

fn check_libpfm() -> Check {
    let works = libpfm::is_installed();
    let detail = if works { "through libpfm4" } else { "install libpfm4 for the CPU maker's own names" };
    Check { name: "vendor events", works, detail: detail.into() }
}
