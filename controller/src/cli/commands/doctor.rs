//! The verb `doctor`.

use crate::cli::flags::JsonFlag;
use crate::cli::print;
use crate::launch::checks::{self, ESSENTIAL_CHECK};
use crate::output::json::ChecksJson;
use crate::output::text;
use crate::support::console;
use crate::support::failure::{ExitStatus, Outcome};

/// Prints every check, and fails only if there can be no session at all.
///
/// # Safety
///
/// The process must have only one thread.
pub unsafe fn doctor(format: JsonFlag) -> Outcome {
    // SAFETY: The caller guarantees that the process has only one thread.
    let checks = unsafe { checks::run_all() }?;
    if format.json {
        console::emit_json(&ChecksJson::of(&checks))?;
    } else {
        console::emit_text(&text::doctor::render(&checks, print::style()))?;
    }
    let can_have_session = checks.iter().any(|check| check.name == ESSENTIAL_CHECK && check.works);
    Ok(if can_have_session { ExitStatus::SUCCESS } else { ExitStatus::FAILED })
}
