//! Compares the reports of four fixed recordings with the transcripts in `tests/golden`.
//!
//! A transcript is a list of commands, each followed by what it printed. `tests/golden/README.md` gives
//! the format. `PERFTAP_UPDATE_GOLDEN=1` rewrites the transcripts from what the commands print now.

use std::fmt::Write;
use std::fs;

use perftap_tests::*;

const PROMPT: &str = "$ ";

/// A failure shows at most this many lines from each side of a difference.
const MAX_LINES_SHOWN: usize = 20;

/// Splits a transcript into its entries, each of which begins with its command's line.
fn entries(transcript: &str) -> Vec<String> {
    let mut entries: Vec<String> = Vec::new();
    for line in transcript.split_inclusive('\n') {
        if line.starts_with(PROMPT) {
            entries.push(String::new());
        }
        entries.last_mut().expect("a transcript begins with a command").push_str(line);
    }
    entries
}

/// Runs a command, and returns its entry in a transcript.
fn transcribe(lab: &Lab, command: &str) -> String {
    let ran = lab.try_to(&format!("export TZ=UTC; {command}"));
    let mut entry = format!("{PROMPT}{command}\n{}", ran.out);
    if !entry.ends_with('\n') {
        entry.push_str("\n[no newline]\n");
    }
    for line in ran.err.lines() {
        writeln!(entry, "[stderr] {line}").unwrap();
    }
    if ran.status != 0 {
        writeln!(entry, "[status {}]", ran.status).unwrap();
    }
    entry
}

/// Shows the lines between the common beginning and the common end of two texts.
fn differing_lines(expected: &str, actual: &str) -> String {
    let mut expected: Vec<&str> = expected.lines().collect();
    let mut actual: Vec<&str> = actual.lines().collect();
    while !expected.is_empty() && expected.last() == actual.last() {
        expected.pop();
        actual.pop();
    }
    let common = expected.iter().zip(&actual).take_while(|(old, new)| old == new).count();
    let mut shown = format!("from line {common} of its output:\n");
    for (sign, lines) in [('-', &expected[common..]), ('+', &actual[common..])] {
        for line in lines.iter().take(MAX_LINES_SHOWN) {
            writeln!(shown, "{sign}{line}").unwrap();
        }
        if lines.len() > MAX_LINES_SHOWN {
            writeln!(shown, "{sign}(and {} more lines)", lines.len() - MAX_LINES_SHOWN).unwrap();
        }
    }
    shown
}

/// Returns a lab that holds copies of the recordings `phases`, `mixed`, `service` and `train`.
pub fn lab_with_recordings() -> Lab {
    let tests = repository().join("tests");
    // The lab belongs to the current user, because other users may be unable to read the checkout.
    let lab = Lab::own();
    lab.sh(&format!(
        "cp -r '{0}/recordings/format-1' phases && cp -r '{0}/golden/mixed' '{0}/golden/service' '{0}/golden/train' .",
        tests.display()
    ));
    lab
}

#[track_caller]
fn assert_matches_transcript(name: &str) {
    let lab = lab_with_recordings();
    let path = repository().join("tests/golden").join(name);
    let entries = entries(&fs::read_to_string(&path).unwrap());
    assert!(!entries.is_empty(), "{name} has no commands");
    let mut transcript = String::new();
    let mut differences = String::new();
    for expected in entries {
        let command = &expected.lines().next().unwrap()[PROMPT.len()..];
        let actual = transcribe(&lab, command);
        if actual != expected {
            writeln!(differences, "`{command}` differs {}", differing_lines(&expected, &actual)).unwrap();
        }
        transcript.push_str(&actual);
    }
    if std::env::var_os("PERFTAP_UPDATE_GOLDEN").is_some_and(|value| value == "1") {
        fs::write(&path, transcript).unwrap();
    } else {
        assert!(
            differences.is_empty(),
            "{differences}If the change is meant, set PERFTAP_UPDATE_GOLDEN=1 to rewrite tests/golden/{name}."
        );
    }
}

#[test]
fn summaries_and_overviews_are_unchanged() {
    assert_matches_transcript("summaries.txt");
}

#[test]
fn breakdowns_and_function_views_are_unchanged() {
    assert_matches_transcript("details.txt");
}

#[test]
fn filtered_reports_are_unchanged() {
    assert_matches_transcript("filters.txt");
}

#[test]
fn diffs_are_unchanged() {
    assert_matches_transcript("diffs.txt");
}

#[test]
fn the_json_is_unchanged() {
    assert_matches_transcript("json.txt");
}

#[test]
fn exports_are_unchanged() {
    assert_matches_transcript("exports.txt");
}

#[test]
fn the_reports_of_a_gpu_are_unchanged() {
    assert_matches_transcript("gpu.txt");
}

#[test]
fn the_data_of_the_html_page_is_unchanged() {
    assert_matches_transcript("page.txt");
}

#[test]
fn the_rust_library_reads_the_same_windows_as_the_json_has() {
    let lab = lab_with_recordings();
    for name in ["phases", "mixed"] {
        let printed = lab.json(&format!("perftap report {name} --json"))["windows"].take();
        let printed: Vec<perftap::records::Window> = serde_json::from_value(printed).unwrap();
        // Both sides are parsed from text, since serde_json may parse the last digit of a float inexactly.
        let read = serde_json::to_string(&perftap::Recording::open(lab.path(name)).unwrap().windows).unwrap();
        assert_eq!(serde_json::from_str::<Vec<perftap::records::Window>>(&read).unwrap(), printed, "{name}");
    }
}

#[test]
fn a_failure_shows_only_the_lines_that_differ() {
    let shown = differing_lines("$ command\nsame\nold\nlast\n", "$ command\nsame\nnew\nmore\nlast\n");
    assert_eq!(shown, "from line 2 of its output:\n-old\n+new\n+more\n");
}
