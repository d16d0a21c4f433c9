//! `diff`, and its `--fail-if`.

use perftap_tests::*;
use serde_json::Value;

fn significant(diff: &Value) -> Vec<&str> {
    let functions = diff["functions"].as_array().unwrap().iter();
    functions.filter(|f| f["significant"] == true).map(|f| f["name"].as_str().unwrap()).collect()
}

/// Records the windows "even", split 3:1, and "tilted", split 1:3, which touch 10,000 and 30,000 pages.
fn record_a_shift(lab: &Lab) {
    let mut job = lab.worker("");
    for (label, work) in [("even", ["split 1500", "touch 10000"]), ("tilted", ["tilt 1500", "touch 30000"])] {
        lab.start(&format!("--label {label}"));
        job.have_all_done(&work);
        lab.stop();
    }
    lab.sh("perftap exit");
}

#[test]
fn a_shift_from_3_to_1_to_1_to_3_comes_first() {
    let lab = Lab::new();
    record_a_shift(&lab);
    let diff = lab.json("perftap diff even tilted --json");
    let mut top = significant(&diff)[..2].to_vec();
    top.sort_unstable();
    assert_eq!(top, ["heavy", "light"]);
    for function in &diff["functions"].as_array().unwrap()[..2] {
        let truth = if function["name"] == "heavy" { -0.5 } else { 0.5 };
        assert!((function["change"].as_f64().unwrap() - truth).abs() < 0.1, "{function}");
    }
    let faults = &diff["counters"]["page-faults"];
    assert_near(faults["b"].as_u64().unwrap(), 30_000, 0.01);
    let seconds = diff["b"]["duration_ns"].as_f64().unwrap() / 1e9;
    assert!((faults["rate_b"].as_f64().unwrap() * seconds - faults["b"].as_f64().unwrap()).abs() < 1.0);
    assert!(
        diff["counters"].as_object().unwrap().values().all(|c| c["a"].is_null() == c["rate_a"].is_null())
    );

    assert_says(&lab.sh("perftap diff 1 2").out, &["shares have changed", "heavy", "99% confidence"]);
    assert!(significant(&lab.json("perftap diff 1 even --json")).is_empty());
}

#[test]
fn functions_are_matched_by_name_across_a_rebuild() {
    let lab = Lab::new();
    for (directory, flags, work) in [("old", "-O2", "split"), ("new", "-O2 -falign-functions=4096", "tilt")] {
        lab.sh(&format!("cc {flags} -pthread {} -o job -ldl", staged("worker.c")));
        lab.sh(&format!("echo {work} 800 | perftap record -o {directory} -- ./job"));
    }
    let diff = lab.json("perftap diff new old:1 1 --json");
    let light: Vec<_> =
        diff["functions"].as_array().unwrap().iter().filter(|f| f["name"] == "light").collect();
    let share = |side: &str| light[0][side].as_f64().unwrap();
    assert!(
        light.len() == 1 && (0.1..0.4).contains(&share("share_a")) && share("share_b") > 0.6,
        "{light:?}"
    );
}

#[test]
fn fail_if_fails_when_its_condition_holds_or_cannot_be_judged() {
    let lab = Lab::new();
    record_a_shift(&lab);
    let fail_if = |condition: &str| format!("perftap diff even tilted --fail-if '{condition}'");
    for holds in
        ["significant > 0", "largest-gain > 30", "b.page-faults > 2.5 * a.page-faults", "b.share:light > 0.5"]
    {
        assert_says(&lab.fails(&fail_if(holds), 1, &["failed"]).out, &["heavy"]);
    }
    for does_not in
        ["largest-gain > 70", "b.page-faults > 3.5 * a.page-faults", "b.share:heavy > a.share:heavy"]
    {
        lab.sh(&fail_if(does_not));
    }
    lab.fails(&fail_if("page-faults > 1"), 2, &["a.page-faults or b.page-faults"]);
    lab.fails(&fail_if("b.page-fualts > 1"), 2, &["page-fualts"]);
    lab.fails(&fail_if("b.share:havy > 0"), 2, &["havy"]);

    lab.sh("perftap record -F 0 -- true");
    lab.fails("perftap diff 1 3 --fail-if 'significant > 0'", 1, &["cannot judge", "not measured"]);
    lab.fails("perftap diff 1 9", 1, &["no window \"9\"", "2 (tilted)"]);
}
