//! Records with strace which events a command opens, so that perftap's can be compared with perf's.

use std::collections::BTreeMap;

use perftap_tests::*;

/// The fields of `perf_event_attr` that a spelling decides. strace prints the third and fourth under other
/// names for a breakpoint, and of the last two only the one that applies.
const FIELDS: [&str; 18] = [
    "type",
    "config",
    "config1",
    "config2",
    "bp_type",
    "bp_addr",
    "bp_len",
    "exclude_user",
    "exclude_kernel",
    "exclude_hv",
    "exclude_idle",
    "exclude_host",
    "exclude_guest",
    "precise_ip",
    "pinned",
    "exclusive",
    "sample_period",
    "sample_freq",
];

/// The fields of an event that are not 0, and `member` if it has joined a group.
pub type Fields = BTreeMap<&'static str, u64>;

/// One call of `perf_event_open`.
pub struct Open {
    pub fields: Fields,
    pub has_succeeded: bool,
    /// The events on the measured job are inherited, and those that only try something out are not.
    pub is_inherited: bool,
    pub is_counter: bool,
    pub is_sampler: bool,
}

/// strace writes a cache event as `a<<16|b<<8|c`.
fn parse_value(text: &str) -> u64 {
    let number = |text: &str| match text.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16).unwrap(),
        None => text.parse().unwrap(),
    };
    let term = |text: &str| match text.split_once("<<") {
        Some((value, by)) => number(value) << number(by),
        None => number(text),
    };
    text.split('|').map(term).sum()
}

fn parse_call(line: &str) -> Option<Open> {
    let (attr, rest) = line.strip_prefix("perf_event_open({")?.rsplit_once("}, ")?;
    let value = |name: &str| {
        let mut words = attr.split([',', ' ']);
        words.find_map(|word| word.strip_prefix(name)?.strip_prefix('=')).map_or(0, parse_value)
    };
    let mut fields: Fields = FIELDS.into_iter().map(|name| (name, value(name))).collect();
    fields.insert("member", (rest.split(", ").nth(2)? != "-1").into());
    fields.retain(|_, value| *value != 0);
    let is_sampler = value("sample_period") + value("sample_freq") != 0;
    Some(Open {
        fields,
        has_succeeded: !rest.contains("= -1"),
        is_inherited: value("inherit") == 1,
        is_counter: !is_sampler && value("read_format") & 3 == 3,
        is_sampler,
    })
}

/// Wraps a command line of root so that it runs with tracefs mounted, in a mount namespace of its own.
pub fn with_tracefs(line: &str) -> String {
    format!("exec unshare -m sh -c 'mount -t tracefs none /sys/kernel/tracing 2> /dev/null; {line}'")
}

/// Runs `command`, which finds `spelling` in `$EVENTS`. Returns how it ended, and what it has opened.
pub fn trace(lab: &Lab, command: &str, spelling: &str) -> (Ran, Vec<Open>) {
    let strace = "strace -ff --seccomp-bpf -qq -v -X raw -e trace=perf_event_open -o trace";
    let mut shell = lab.shell(&with_tracefs(&format!("{strace} env {command}")));
    let ran = Ran::of(shell.env("EVENTS", spelling), COMMAND_TIMEOUT);
    let mut opens = Vec::new();
    for entry in std::fs::read_dir(lab.path("")).unwrap().flatten() {
        if entry.file_name().to_string_lossy().starts_with("trace.") {
            opens.extend(std::fs::read_to_string(entry.path()).unwrap().lines().filter_map(parse_call));
            std::fs::remove_file(entry.path()).unwrap();
        }
    }
    (ran, opens)
}

/// Returns the counters that are on the job. If the machine has none of them, it returns the first attempt.
pub fn counters(opens: &[Open]) -> Vec<Fields> {
    let attempts = || opens.iter().filter(|open| open.is_counter);
    let on_job = attempts().filter(|open| open.has_succeeded && open.is_inherited);
    let mut counters: Vec<Fields> = on_job.map(|open| open.fields.clone()).collect();
    if counters.is_empty() {
        counters.extend(attempts().next().map(|open| open.fields.clone()));
    }
    counters
}

pub const PERF_STAT: &str = "perf stat -e \"$EVENTS\" true";
pub const PERFTAP_COUNTING: &str = "perftap record -F 0 -e \"$EVENTS\" -- true";

/// Asserts that perftap and `perf stat` both accept `spelling`, and open the same counters for it.
#[track_caller]
pub fn assert_counts_like_perf(lab: &Lab, spelling: &str) {
    let (perf, perfs) = trace(lab, PERF_STAT, spelling);
    assert!(!perf.err.contains("syntax error"), "perf refuses {spelling}: {}", perf.err);
    let (perftap, ours) = trace(lab, PERFTAP_COUNTING, spelling);
    assert_eq!(perftap.status, 0, "{spelling}: {}", perftap.err);
    let (mut perfs, mut ours) = (counters(&perfs), counters(&ours));
    assert!(!perfs.is_empty(), "{spelling}: {}", perf.err);
    for fields in perfs.iter_mut().chain(&mut ours) {
        ignore_default_for_guests(spelling, fields);
    }
    // perf takes the matches of a wildcard in the order of their directory.
    if spelling.contains('*') {
        perfs.sort();
        ours.sort();
    }
    assert_eq!(ours, perfs, "{spelling}");
}

/// Without `G` or `H`, whether perf excludes guests depends on its version and on unrelated modifiers.
pub fn ignore_default_for_guests(spelling: &str, fields: &mut Fields) {
    if !spelling.contains(['G', 'H']) {
        fields.remove("exclude_guest");
    }
}
