//! Checks that the calls which belong behind one interface are made nowhere else.

use std::fs;
use std::path::Path;

use perftap_tests::repository;

const SOURCES: &[&str] = &["agent/src", "common/src", "controller/src", "gpu/src"];

/// What a file would have to name in order to use the kernel, a clock or a file.
const EFFECTS: &[&str] = &[
    "fs::",
    "File::",
    "libc::",
    "nix::",
    "clock::",
    "Instant",
    "SystemTime",
    "thread::",
    "unsafe ",
    "shm::",
];

/// Returns whether `word` is in the line, other than as the end of a longer name.
fn has_word(line: &str, word: &str) -> bool {
    line.match_indices(word).any(|(at, _)| !line[..at].ends_with(|c: char| c.is_alphanumeric() || c == '_'))
}

/// Adds each line of code below `path` that contains one of `words` to `found`, after its file's name.
/// Comments and unit tests are left out.
fn search(path: &Path, words: &[&str], found: &mut Vec<String>) {
    if path.file_stem().is_some_and(|name| name == "tests") {
        return;
    }
    if path.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            search(&entry.unwrap().path(), words, found);
        }
        return;
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    for line in code.lines() {
        let is_comment = line.trim_start().starts_with("//");
        if !is_comment && words.iter().any(|word| has_word(line, word)) {
            found.push(format!("{}: {}", path.strip_prefix(repository()).unwrap().display(), line.trim()));
        }
    }
}

fn lines_with(words: &[&str], folders: &[&str]) -> Vec<String> {
    let mut found = Vec::new();
    for folder in folders {
        search(&repository().join(folder), words, &mut found);
    }
    found
}

#[track_caller]
fn assert_only_in(words: &[&str], places: &[&str]) {
    let mut lines = lines_with(words, SOURCES);
    assert!(!lines.is_empty(), "no code has any of {words:?}, so this check is out of date");
    lines.retain(|line| !places.iter().any(|place| line.starts_with(place)));
    assert!(lines.is_empty(), "only {places:?} may have these lines: {lines:#?}");
}

#[test]
fn perf_calls_go_through_the_kernel_trait() {
    let calls = ["perf_event_open(", "SYS_perf_event_open", "ioctl(", "ioctls", "SYS_ioctl", "Ring::map("];
    assert_only_in(&calls, &["agent/src/kernel/calls.rs"]);
    assert_only_in(
        &["perf_event_mmap_page"],
        &["agent/src/kernel/ring.rs", "agent/src/kernel/counter_page/"],
    );
}

#[test]
fn only_the_real_medium_opens_a_sessions_segments() {
    let names = ["board_path(", "word_path(", "board_name(", "shared_memory"];
    assert_only_in(&names, &["common/src/name.rs", "common/src/control/shm/"]);
}

#[test]
fn the_protocol_the_state_machine_and_the_analysis_do_no_input_or_output() {
    let folders =
        ["common/src/control/protocol", "agent/src/session/state_machine", "controller/src/analysis"];
    let lines = lines_with(EFFECTS, &folders);
    assert!(lines.is_empty(), "{lines:#?}");
}

#[test]
fn only_the_command_line_uses_clap() {
    assert_only_in(&["clap"], &["controller/src/cli/", "controller/src/fuzz/"]);
}
