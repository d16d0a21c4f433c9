//! Fuzzes the parsers of what users type: arguments, counter files and the selection of windows.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::Parser;
use perftap_common::control::validate_label;
use perftap_common::recording::WindowNumber;
use perftap_common::spec::Spec;

use crate::cli::arguments::{Cli, Verb};
use crate::recording::select::{LabelledWindow, match_windows};
use crate::session::options::{StartOptions, counter_file};

/// Takes each line for an argument of `perftap`. No verb is carried out.
pub fn command_line(bytes: &[u8]) {
    match parse_arguments(&[], bytes) {
        Some(Verb::Start(args)) => build_request(args.options()),
        Some(Verb::Record(args)) => build_request(args.start.options()),
        _ => {}
    }
}

/// Takes the bytes for the file of `-i`, under a name for each of its formats.
pub fn counter_file(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    for name in ["counters.txt", "counters.json", "counters.yaml"] {
        let _ = counter_file::parse(Path::new(name), &text);
    }
}

/// Takes the first line for the value of `--window`, and each other for the label file of a window.
pub fn selection(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let mut lines = text.lines();
    let wanted = lines.next().unwrap_or_default();
    let to_window =
        |(number, line)| LabelledWindow { number: WindowNumber(number), label: validate_label(line).ok() };
    let windows: Vec<LabelledWindow> = (1..).zip(lines).map(to_window).collect();
    for number in match_windows(&windows, wanted).numbers {
        assert!(windows.iter().any(|window| window.number == number));
    }
}

/// Parses the command line that has the `leading` arguments, and then one for each of `lines`.
pub fn parse_arguments(leading: &[&str], lines: &[u8]) -> Option<Verb> {
    let leading = ["perftap"].iter().chain(leading).map(OsStr::new);
    let rest = lines.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).map(OsStr::from_bytes);
    Some(Cli::try_parse_from(leading.chain(rest)).ok()?.verb)
}

/// Checks the options of a start and converts them, as a start does before it sends them to a session.
pub fn build_request(mut options: StartOptions) {
    // Without its text, the file of `-i` would be read from this machine.
    options.measure.input_text.get_or_insert_with(|| "pmc: task-clock".into());
    let _ = options.request(&Spec::default());
}
