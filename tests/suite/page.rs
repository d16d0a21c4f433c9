//! Tests `--html` in Chromium. Each test makes a recording, and `tests/hosts/browse.py` checks its page.

use perftap_tests::*;

use crate::script_views::made_up::{Process, write_stacks, write_window};

/// Text with markup in it. A thread's name keeps only 15 bytes, so each special character comes within those.
const AWKWARD: &str = "<b>\"';\n\u{1b}[31m</script><!--<img src=x onerror=alert(1)>&lt;\u{202e}";

fn interpreter() -> String {
    format!("{}/numpy/bin/python3", tools().display())
}

pub fn have_browser(lab: &Lab) -> bool {
    have_program("chromium")
        && have(lab.try_to(&format!("{} -c 'import playwright'", interpreter())).status == 0, "playwright")
}

/// Returns the sum of an amount that the page's data gives by step, as pairs of a gap and an amount in base 26.
pub fn sum_steps(by_step: &serde_json::Value) -> u64 {
    let numbers = by_step.as_str().unwrap().split_inclusive(char::is_uppercase);
    let parse =
        |digits: &str| digits.bytes().fold(0, |number, digit| 26 * number + u64::from(digit & 31) - 1);
    numbers.skip(1).step_by(2).map(parse).sum()
}

/// Writes the page of the session's recording, and runs the group `checks` of `browse.py` on it.
#[track_caller]
pub fn browse(lab: &Lab, checks: &str) {
    lab.sh("perftap report --html report.html");
    lab.sh(&format!("{} -B {} {checks}", interpreter(), staged("browse.py")));
}

#[test]
fn the_page_has_the_reports_numbers_and_works_by_keyboard() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    let phases = linked_host("phases.c");
    let mut ranks = [0, 1]
        .map(|rank| lab.run_with(&format!("OMPI_COMM_WORLD_RANK={rank}"), &format!("-- {phases} step")));
    for (options, work) in [
        ("-l before", ["600 200", "150 50"]),
        ("-l after", ["200 600", "50 150"]),
        ("-l counted -F 0", ["20 20", "20 20"]),
    ] {
        lab.start(options);
        ranks[0].have_done(work[0]);
        ranks[1].have_done(work[1]);
        lab.stop();
    }
    lab.sh("perftap diff before after --html diff.html");
    browse(&lab, "Phases");
}

#[test]
fn awkward_names_stay_plain_text_in_the_page() {
    let lab = Lab::new();
    if !have_browser(&lab) || !have_program("objcopy") {
        return;
    }
    std::fs::write(lab.path("name"), AWKWARD).unwrap();
    let rename = r#"objcopy --strip-debug -R .note.gnu.build-id --redefine-sym "solve=$(cat name)""#;
    lab.sh(&format!("{rename} {} renamed", linked_host("phases.c")));
    let mut job = lab.run(r#"-- ./renamed "$(cat name)""#);
    for work in ["0 300", "300 0"] {
        lab.start(r#"-l "$(cat name)""#);
        job.have_done(work);
        lab.stop();
    }
    lab.sh("perftap diff 1 2 --html diff.html");
    browse(&lab, "Names");
}

#[test]
fn with_more_stacks_than_the_page_keeps_its_totals_are_still_exact() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    let mut job = lab.worker("");
    job.have_done("wander 1");
    lab.sample("-F 5000", 20_000);
    job.kill();
    browse(&lab, "ManyStacks");
}

#[test]
fn the_page_of_a_python_job_begins_with_its_script_frames() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    let stacks = [("heavy@/src/work.py:4:5;python3!eval", 750), ("light@/src/work.py:8:9;python3!eval", 250)];
    write_stacks(&lab, 1, &stacks);
    browse(&lab, "Python");
}

#[test]
fn the_page_follows_a_stretch_and_agrees_with_the_text_on_inlined_code() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    let mut job = lab.run(&format!("-- {}", linked_host("rows.cpp")));
    for work in [&["hash 1000", "hold 200", "nap 1500", "hold 0", "sort 700"][..], &["sort 300"]] {
        lab.start("--off-cpu");
        for step in work {
            job.have_done(step);
        }
        lab.stop();
    }
    lab.sh("perftap diff 1 2 --html diff.html");
    browse(&lab, "Rows");
}

#[test]
fn the_page_of_an_old_recording_has_the_peak_so_far_and_the_ranks_headline() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    let recording = repository().join("tests/golden/mixed");
    lab.sh(&format!("cp -rT {} {}", recording.display(), lab.output().display()));
    browse(&lab, "OldRecording");
}

#[test]
fn a_function_is_found_exactly_and_zoomed_in_on_however_deep_it_is() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    let main = "libc.so.6!__libc_start_call_main;job!main";
    let levels: String = (1..=30).map(|level| format!(";job!level{level}")).collect();
    let stacks = [
        (format!("{main};job!call"), 100),
        (format!("{main}{levels};job!call"), 300),
        (format!("{main}{levels};job!call;job!leaf"), 200),
        (format!("{main};job!other"), 399),
        (format!("{main};job!other;job!rare"), 1),
    ];
    write_stacks(&lab, 1, &stacks.each_ref().map(|(stack, samples)| (&**stack, *samples)));
    browse(&lab, "DeepStacks");
}

#[test]
fn long_names_that_begin_alike_can_be_told_apart() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    let file = "/home/user/projects/storefront/packages/checkout-service/build/generated/server.js";
    let mut stacks = Vec::from_iter((1..=6).map(|line| (format!("jit:JS:* {file}:{line}:9"), 100 * line)));
    for argument in ["unsigned char", "unsigned short"] {
        let parser = format!("v8::internal::JsonParser<{argument}>");
        stacks
            .push((format!("node!{parser}::ParseJsonValue(v8::internal::Handle<v8::internal::Object>)"), 50));
    }
    write_stacks(&lab, 1, &Vec::from_iter(stacks.iter().map(|(stack, samples)| (&**stack, *samples))));
    browse(&lab, "Node");
}

#[test]
fn the_slow_rank_is_in_view_on_a_phone() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    for (window, count) in [(1, 8), (2, 200)] {
        let of_rank = |rank| {
            let stacks = if rank + 1 == count { &[("job!solve", 877)] } else { &[("job!solve", 100)] };
            Process { pid: 100 + rank, rank: Some(rank), hertz: 1000, stacks }
        };
        write_window(&lab, window, &Vec::from_iter((0..count).map(of_rank)));
    }
    browse(&lab, "Ranks");
}

#[test]
fn against_matches_python_functions_as_diff_does() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    let eval = "python3!_PyEval_EvalFrameDefault";
    let windows: [&[(&str, u64)]; 4] = [
        &[
            ("heavy@/old/work.py:4:5", 600),
            ("light@/old/work.py:8:9", 100),
            ("steady@/old/work.py:12:13", 300),
        ],
        &[
            ("heavy@/new/work.py:6:7", 300),
            ("light@/new/work.py:10:11", 390),
            ("steady@/new/work.py:14:15", 310),
        ],
        &[("heavy@/old/work.py:4:5", 400), ("light@/old/work.py:9:10", 100), ("unread", 300)],
        &[("python3!main", 500)],
    ];
    for (number, stacks) in (1..).zip(windows) {
        let stacks =
            Vec::from_iter(stacks.iter().map(|(frame, samples)| (format!("{frame};{eval}"), *samples)));
        write_stacks(
            &lab,
            number,
            &Vec::from_iter(stacks.iter().map(|(stack, samples)| (&**stack, *samples))),
        );
    }
    browse(&lab, "MovedPython");
}

#[test]
fn hundreds_of_windows_have_trends_and_can_be_chosen_by_number() {
    let lab = Lab::new();
    if !have_browser(&lab) {
        return;
    }
    for number in 1..=300 {
        let parsing = if number < 143 { 50 } else { 200 };
        write_stacks(&lab, number, &[("job!main;job!parse", parsing), ("job!main;job!serve", 500 - parsing)]);
    }
    browse(&lab, "ManyWindows");
}
