//! Prints what several verbs have in common: summaries of windows, dumps, faults and damage.

use std::io::IsTerminal;

use anyhow::Result;

use super::flags::JsonFlag;
use crate::analysis::{Dump, Window};
use crate::output::json::{DumpJson, ReportJson};
use crate::output::text::{self, summary};
use crate::session::verbs::{Fault, Summary};
use crate::support::console;
use crate::support::failure::{ExitStatus, Outcome};
use crate::support::terminal::Style;

/// Returns the style for standard output, which has colour only on a terminal where that is wanted.
pub fn style() -> Style {
    let is_unwanted = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let is_dumb = std::env::var_os("TERM").is_some_and(|terminal| terminal == "dumb");
    Style { colour: std::io::stdout().is_terminal() && !is_unwanted && !is_dumb }
}

/// Prints the summary of each of the windows of `session`, which records in `output`.
pub fn windows(session: &str, output: Option<&str>, windows: &[Window], format: JsonFlag) -> Result<()> {
    if format.json {
        return console::emit_json(&ReportJson::new(session, windows).with_output(output));
    }
    let summaries: Vec<String> = windows.iter().map(|window| summary::render(window, style())).collect();
    console::emit_text(&summaries.join("\n"))
}

/// Prints whatever a verb could read of its windows, and then fails if the verb had a fault.
pub fn summary(session: &str, output: Option<&str>, summary: Summary, format: JsonFlag) -> Outcome {
    let printed = summary.windows.map_or(Ok(()), |loaded| windows(session, output, &loaded, format));
    faults(summary.faults)?;
    printed?;
    Ok(ExitStatus::SUCCESS)
}

pub fn dump(dump: &Dump, format: JsonFlag) -> Result<()> {
    if format.json {
        console::emit_json(&DumpJson::of(dump))
    } else {
        console::emit_text(&text::dump::render(dump, style()))
    }
}

/// Tells of the faults that are tolerated, and fails with the first of the others.
pub fn faults(faults: Vec<Fault>) -> Outcome {
    let mut first_error = None;
    for fault in faults {
        match fault {
            Fault::Tolerated(notice) => console::tell(&notice),
            Fault::Incomplete(error) | Fault::Incidental(error) => first_error = first_error.or(Some(error)),
        }
    }
    first_error.map_or(Ok(ExitStatus::SUCCESS), Err)
}

/// Tells of any damage to the files of `windows`, and returns the status to exit with. What is intact in a
/// damaged recording is still shown, so a script needs the status to notice.
pub fn damage(windows: &[Window]) -> ExitStatus {
    let mut status = ExitStatus::SUCCESS;
    for damage in windows.iter().flat_map(|window| &window.damage) {
        console::tell(damage);
        status = ExitStatus::FAILED;
    }
    status
}
