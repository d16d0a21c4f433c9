//! One function for each verb.

mod across;
mod agent;
mod attach;
mod control;
mod diff;
mod doctor;
mod export;
mod inspect;
mod list;
mod manual;
mod record;
mod report;
mod run;
mod selection;

use std::os::unix::ffi::OsStrExt;

use perftap_common::process::Pid;
use serde_json::json;

use super::arguments::{Command, LibPath};
use crate::output::json::SCHEMA;
use crate::support::failure::Outcome;
use crate::support::{console, shared_library};

pub fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Run(run) => run::run(&run),
        Command::Attach(attach) => attach::attach(&attach),
        Command::Agent { pid } => agent::serve(pid.map(Pid)),
        Command::Start(start) => control::start(&start, false),
        Command::Arm(arm) => control::start(&arm.into(), true),
        Command::Snapshot(snapshot) => control::snapshot(&snapshot),
        Command::Node => crate::session::cluster::node::serve(),
        Command::Stop(control) => control::stop(&control),
        Command::Exit(control) => control::exit(&control),
        Command::Record(record) => record::record(&record),
        Command::Ls(everywhere) => inspect::ls(&everywhere),
        Command::Status(status) => inspect::status(&status),
        Command::Clean(everywhere) => inspect::clean(&everywhere),
        Command::Report(report) => report::report(&report),
        Command::Export(export) => export::export(&export),
        Command::Diff(diff) => diff::diff(&diff),
        Command::Top(which) => super::top::top(&which),
        Command::List(list) => list::list(&list),
        Command::Doctor(format) => doctor::doctor(format),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man { directory } => manual::man(&directory),
        Command::LibPath(arguments) => lib_path(&arguments),
    }
}

fn lib_path(arguments: &LibPath) -> Outcome {
    let mut path = shared_library::path()?;
    if arguments.include_dir {
        path.pop();
    }
    if arguments.format.json {
        console::emit_json(&json!({"schema": SCHEMA, "path": path.to_string_lossy()}))?;
    } else {
        console::emit(|out| out.write_all(&[path.as_os_str().as_bytes(), b"\n"].concat()))?;
    }
    Ok(0)
}
