//! Dumps a process that has no session.

use perftap_common::process::Pid;

use super::error::{Error, classify};
use crate::output::json::DumpJson;
use crate::output::records::Dump;
use crate::session::dump::{DEFAULT_TIMEOUT, of_process};

/// Returns where every thread of a process and of its descendants is now, as `perftap dump PID` does.
///
/// The process needs no agent, and is not stopped.
pub fn dump(pid: u32) -> Result<Dump, Error> {
    classify(|| Ok(Dump::of(&DumpJson::of(&of_process(Pid(pid), DEFAULT_TIMEOUT)?))))
}
