//! One function for each verb.

mod attach;
mod control;
mod doctor;
mod inspect;
mod list;
mod record;
mod report;
mod run;

use std::os::unix::ffi::OsStrExt;

use perftap_common::process::Pid;
use serde_json::json;

use crate::cli::{Command, Format};
use crate::failure::Outcome;
use crate::render::json::SCHEMA;
use crate::{console, library};

pub fn dispatch(command: Command) -> Outcome {
    match command {
        Command::Run(run) => run::run(&run),
        Command::Attach(attach) => attach::attach(&attach),
        Command::Agent { pid } => attach::serve(pid.map(Pid)),
        Command::Start(start) => control::start(&start),
        Command::Stop(control) => control::stop(&control),
        Command::Exit(control) => control::exit(&control),
        Command::Record(record) => record::record(&record),
        Command::Ls(format) => inspect::ls(format),
        Command::Status(status) => inspect::status(&status),
        Command::Clean(format) => inspect::clean(format),
        Command::Report(report) => report::report(&report),
        Command::Export(export) => report::export(&export),
        Command::List(list) => list::list(&list),
        Command::Doctor(format) => doctor::doctor(format),
        Command::LibPath(format) => lib_path(format),
    }
}

fn lib_path(format: Format) -> Outcome {
    let path = library::path()?;
    if format.json {
        console::emit_json(&json!({"schema": SCHEMA, "path": path.to_string_lossy()}))?;
    } else {
        console::emit(|out| out.write_all(&[path.as_os_str().as_bytes(), b"\n"].concat()))?;
    }
    Ok(0)
}
