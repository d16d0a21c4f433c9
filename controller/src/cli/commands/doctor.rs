//! `doctor`: tries everything that a session needs, as this user on this machine.

use perftap_agent::probe::{self, Abilities};
use perftap_common::cpus::Cpus;
use perftap_common::event::parse_list;
use perftap_common::name::SHM_DIRECTORY;
use perftap_common::recording::frame::{Counter, Source};
use perftap_common::spec::Spec;

use crate::cli::arguments::Format;
use crate::output::text::checks::{self, Check};
use crate::recording::symbols;
use crate::session::libpfm;
use crate::support::failure::Outcome;
use crate::support::units;
use crate::support::{console, shared_library};

/// More than a board and a word take.
const SESSION_BYTES: usize = 128 * 1024;

/// Exits with 1 only if no session can be had at all.
pub fn doctor(format: Format) -> Outcome {
    let counters = parse_list("task-clock,page-faults:k,instructions,mem:0x1000:w")?;
    let Abilities { counters, sampling, buffers } = probe::abilities(&Spec { counters, ..Spec::default() });
    let counted =
        |counter: &Counter, yes: &str| counter.source.clone().map(|_| yes.to_owned()).map_err(|m| m.why);
    let sampled = match (sampling.map(|sampling| sampling.source), buffers) {
        (Some(Err(missing)), _) | (_, Some(Err(missing))) => Err(missing.why),
        (source, buffers) => {
            let (cpus, bytes) = buffers.and_then(Result::ok).unwrap_or_default();
            let whose = if source == Some(Ok(Source::Perf)) { "user and kernel" } else { "user" };
            Ok(format!(
                "{whose} code, with a buffer of {} on each of {cpus} CPUs",
                units::bytes(bytes as u64)
            ))
        }
    };
    let checks = [
        Check { name: "sessions", outcome: shared_memory() },
        Check { name: "preloading", outcome: preloading() },
        Check { name: "procfs figures", outcome: procfs() },
        Check {
            name: "software counters",
            outcome: counted(&counters[0], "task-clock, page-faults and the like"),
        },
        Check {
            name: "hardware counters",
            outcome: counted(&counters[2], "cycles, instructions and the like"),
        },
        Check { name: "breakpoints", outcome: counted(&counters[3], "mem:ADDRESS:w") },
        Check { name: "sampling", outcome: sampled },
        Check { name: "kernel code", outcome: counted(&counters[1], "counted and sampled") },
        Check { name: "whole CPUs", outcome: probe::check_cpus(&Cpus::Online).map(|()| "-a and -C".into()) },
        Check {
            name: "vendor events",
            outcome: libpfm::is_installed()
                .then(|| "through libpfm4".into())
                .ok_or("install libpfm4 for the CPU maker's own names".into()),
        },
        Check { name: "kernel names", outcome: kernel_names() },
    ];
    if format.json {
        console::emit_json(&checks::json(&checks))?;
    } else {
        console::emit_text(&checks::render(&checks, console::style()))?;
    }
    Ok(u8::from(checks[0].outcome.is_err()))
}

fn shared_memory() -> Result<String, String> {
    let trial = tempfile::tempfile_in(SHM_DIRECTORY)
        .and_then(|mut file| std::io::Write::write_all(&mut file, &[0; SESSION_BYTES]));
    trial.map(|()| format!("{SHM_DIRECTORY} has room")).map_err(|error| {
        format!(
            "cannot write to {SHM_DIRECTORY}: {error}; mount a tmpfs there, or make room with `perftap clean`"
        )
    })
}

fn preloading() -> Result<String, String> {
    if !probe::can_run_inside() {
        return Err(
            "both close_range and unshare are refused, so `run` measures from outside; allow either one"
                .into(),
        );
    }
    shared_library::path().map(|path| path.display().to_string()).map_err(|error| error.to_string())
}

fn procfs() -> Result<String, String> {
    match (std::fs::read("/proc/self/stat"), std::fs::read("/proc/self/io")) {
        (Ok(_), Ok(_)) => Ok("user and system time, memory and I/O".into()),
        (Ok(_), Err(_)) => {
            Err("time and memory, but no I/O; the kernel needs CONFIG_TASK_IO_ACCOUNTING".into())
        }
        (Err(error), _) => Err(format!("cannot read /proc: {error}; mount it")),
    }
}

fn kernel_names() -> Result<String, String> {
    symbols::kernel::check_access().map(|()| "/proc/kallsyms is readable".into())
}
