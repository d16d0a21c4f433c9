//! Tests `--html` in Chromium. Each test makes a recording, and `tests/hosts/browse.py` checks its page.

use perftap_tests::*;

use crate::script_views::made_up::write_stacks;

/// Text with markup in it. A thread's name keeps only 15 bytes, so each special character comes within those.
const AWKWARD: &str = "<b>\"';\n\u{1b}[31m</script><!--<img src=x onerror=alert(1)>&lt;\u{202e}";

fn interpreter() -> String {
    format!("{}/numpy/bin/python3", tools().display())
}

pub fn have_browser(lab: &Lab) -> bool {
    have_program("chromium")
        && have(lab.try_to(&format!("{} -c 'import playwright'", interpreter())).status == 0, "playwright")
}

/// Writes the page of the session's recording, and runs the group `checks` of `browse.py` on it.
#[track_caller]
pub fn browse(lab: &Lab, checks: &str) {
    lab.sh("perftap report --json > report.json && perftap report --html report.html");
    lab.sh(&format!("{} {} {checks}", interpreter(), staged("browse.py")));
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
