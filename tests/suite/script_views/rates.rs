//! Windows whose processes were sampled at different rates.

use perftap_tests::*;
use serde_json::json;

use super::made_up::{Process, columns, folded, write_window};

fn process<'a>(rank: u32, hertz: u64, stacks: &'a [(&'a str, u64)]) -> Process<'a> {
    Process { pid: 41 + rank, rank: Some(rank), hertz, stacks }
}

#[test]
fn shares_are_of_cpu_time_whatever_each_process_was_sampled_at() {
    let lab = Lab::new();
    let (native, python) = ([("job!solve", 1000)], [("step@/w.py:1:2;python3!eval", 1000)]);
    // The last rank has as many samples as the others, and so four times their CPU time.
    let ranks = [
        process(0, 1000, &native),
        process(1, 1000, &native),
        process(2, 1000, &native),
        process(3, 250, &python),
    ];
    write_window(&lab, 1, &ranks);
    let window = lab.window("report --json");
    assert_eq!(window["samples"]["frequencies"], json!([250, 1000]));
    assert_eq!(columns(&window["functions"], &["name", "self"])[0], json!(["eval", 1000]));
    assert_eq!(window["processes"][3]["weight"], 4_000_000_000_u64);
    assert_eq!(columns(&window["ranks"]["outliers"], &["rank", "ratio"]), json!([[3, 4.0]]));
    assert_says(&lab.sh("perftap report").out, &["at 250 and 1000 Hz", "57.1% 57.1% step", "44 job44 57.1%"]);
    assert_says(&lab.sh("perftap report --by rank,cpu").out, &["3 n1 57.1%", "44 1,000 57.1%"]);
    assert_eq!(folded(&lab, "")[2..], ["job43;solve 1000000000", "job44;py::step:/w.py;eval 4000000000"]);
    let csv = lab.sh("perftap export --format csv").out;
    assert_eq!(
        csv.lines().filter(|row| row.contains(",job44,") && row.contains(",share,0.571")).count(),
        2,
        "{csv}"
    );

    let firefox = lab.json("perftap export --format firefox");
    let weights = firefox["threads"][3]["samples"]["weight"].as_array().unwrap();
    assert_eq!(weights.iter().map(|weight| weight.as_u64().unwrap()).sum::<u64>(), 4000);
    assert_says(&lab.sh("perftap export --format perfetto").err, &["different rates"]);

    let python = [("step@/w.py:1:2;python3!eval", 4000)];
    let same_work = [
        process(0, 1000, &native),
        process(1, 1000, &native),
        process(2, 1000, &native),
        process(3, 1000, &python),
    ];
    write_window(&lab, 2, &same_work);
    lab.sh("perftap diff 1 2 --fail-if 'significant > 0'");
}

#[test]
fn the_rate_of_a_process_without_samples_does_not_count() {
    let lab = Lab::new();
    write_window(&lab, 1, &[process(0, 1000, &[]), process(1, 250, &[("job!solve", 100)])]);
    assert_eq!(lab.window("report --json")["samples"]["frequency"], 250);
    assert_eq!(folded(&lab, ""), ["job42;solve 100"]);
}
