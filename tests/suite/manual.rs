//! `--help`, the man pages, the completions, and the cases that the README shows.

use perftap_tests::*;

fn verbs(lab: &Lab) -> Vec<String> {
    let help = lab.sh("perftap --help").out;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let verbs: Vec<String> =
        listed.filter_map(|line| Some(line.strip_prefix("  ")?.split_once(' ')?.0.into())).collect();
    assert!(verbs.len() > 15, "{help}");
    verbs.into_iter().filter(|verb| !["", "help"].contains(&verb.as_str())).collect()
}

#[test]
fn every_verb_has_an_example_a_man_page_and_a_place_in_the_manual() {
    let lab = Lab::new();
    lab.sh("perftap man man/man1");
    let manual = std::fs::read_to_string(repository().join("docs/commands.md")).unwrap();
    for verb in verbs(&lab) {
        let help = lab.sh(&format!("perftap {verb} --help")).out;
        assert_says(help.split_once("\nExample").unwrap_or_default().1, &[&format!("perftap {verb}")]);
        assert_says(&lab.sh(&format!("cat man/man1/perftap-{verb}.1")).out, &[".SH SYNOPSIS", "Example"]);
        assert_says(&manual, &[&format!("`{verb}")]);
    }
}

#[test]
fn bash_completes_verbs_and_options() {
    let lab = Lab::new();
    let complete = |words: &str| {
        let script = format!(
            "source <(perftap completions bash); COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _perftap perftap ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[*]}}"
        );
        lab.sh(&format!("bash -c '{script}'")).out
    };
    assert_eq!(complete("perftap a"), "attach arm annotate\n");
    assert_eq!(complete("perftap start --ke"), "--keep\n");
    for shell in ["zsh", "fish"] {
        assert_says(&lab.sh(&format!("perftap completions {shell}")).out, &["fail-if"]);
    }
}

fn readme() -> String {
    std::fs::read_to_string(repository().join("README.md")).unwrap()
}

/// Runs `command` on a copy of a Python example, since the lab's user may not be able to read the checkout.
fn run_example(lab: &Lab, command: &str, file: &str) -> String {
    std::fs::copy(repository().join("examples/python").join(file), lab.path(file)).unwrap();
    lab.sh(&format!("{command} {file}")).out
}

#[test]
fn the_slow_python_job_has_the_line_that_the_readme_shows() {
    let Some(python) = python() else { return };
    let summary = run_example(&Lab::new(), &format!("perftap record -- {python}"), "slow.py");
    let (_, lines) = summary.split_once("Hottest script lines").unwrap();
    let hottest = lines.lines().nth(2).unwrap();
    assert_says(hottest, &["slow.py:14 count_visitors"]);
    assert_says(&readme(), &["slow.py:14 count_visitors"]);
}

#[test]
fn the_idle_gpu_has_the_cause_that_the_readme_shows() {
    each_runtime([Runtime::OpenCl], |lab, _| {
        let Some(python) = python() else { return };
        let command = format!("POCL_CACHE_DIR=$PWD/pocl perftap record --gpu -- {python}");
        let summary = run_example(lab, &command, "idle_gpu.py");
        assert_says(&summary, &["GPU 0 idle", "blocked load_batch (idle_gpu.py:19)"]);
        assert_says(&readme(), &["mostly while in `load_batch` (idle_gpu.py:19)"]);
    });
}

/// `waiting/ranks.rs` checks that a dump has these places.
#[test]
fn the_hung_job_has_the_lines_that_the_readme_shows() {
    let (waiting, hung) = (place_of("stalls.c", "others wait here"), place_of("stalls.c", "hangs here"));
    assert_says(&readme(), &[&format!("exchange ({waiting})"), &format!("write_checkpoint ({hung})")]);
}
