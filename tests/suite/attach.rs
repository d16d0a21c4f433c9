//! Tests the agent in a process of its own, as `attach` and `run --outside` start it.

use nix::sys::signal::Signal;
use perftap_tests::*;

fn bare_worker(lab: &Lab) -> Job {
    lab.launch(&format!("exec {}", host("worker")))
}

#[test]
fn measures_a_tree_that_was_already_running_and_ends_with_it() {
    each_user(|lab| {
        let mut job = bare_worker(lab);
        job.have_done("child");
        job.have_done("threads 4");
        lab.sh(&format!("perftap attach {0} && perftap attach {0}", job.pid));
        assert_eq!((lab.agents(), job.threads().len()), (vec![(job.pid, "idle".into())], 5));
        lab.start("");
        job.have_done("touch-everywhere 10000");
        job.have_done("split 200");
        let window = lab.stop();
        assert_near(window.count("page-faults"), 100_000, 0.01);
        assert!(window.function("heavy", "total") > 100 && window.whole_share() > 0.95);

        lab.start("");
        job.have_done("touch 5000");
        job.finish();
        let last = lab.window("report --json -w 2");
        last.assert_complete();
        assert_near(last.count("page-faults"), 5000, 0.02);
        wait_until("the agent has gone", || job.outside_agent().is_none() && !lab.board().exists());
    });
}

#[test]
fn obeys_bare_commands_and_exit_and_can_come_again() {
    let lab = Lab::new();
    let mut job = bare_worker(&lab);
    lab.sh(&format!("perftap attach {} && echo 4 > {}", job.pid, lab.word().display()));
    lab.wait_for_state("measuring");
    assert_eq!(lab.sh(&format!("cat /proc/{}/comm", job.outside_agent().unwrap())).out, "perftap\n");
    lab.window("exit --json").assert_complete();
    wait_until("the agent has gone", || job.outside_agent().is_none());
    lab.sh(&format!("perftap attach {}", job.pid));
    assert_eq!(lab.window("record --json --for 10ms")["index"], 2);
    job.have_done("split 1");
}

#[test]
fn a_terminated_agent_closes_its_window_and_a_killed_one_is_named() {
    let lab = Lab::new();
    let mut job = bare_worker(&lab);
    for (ending, is_complete) in [(Signal::SIGTERM, true), (Signal::SIGKILL, false)] {
        lab.sh(&format!("perftap attach {} && perftap start", job.pid));
        let agent = job.outside_agent().unwrap();
        signal(agent, ending);
        wait_until("the agent has gone", || !is_running(agent));
        assert_eq!(lab.report().last().unwrap()["complete"], is_complete);
    }
    lab.fails("perftap start", 3, &["its agent's process was killed", "perftap attach"]);
    job.have_done("split 1");
}

#[test]
fn refuses_what_it_cannot_measure() {
    let lab = Lab::new();
    let mut job = bare_worker(&lab);
    job.have_done("threads 1");
    let thread = job.threads().into_iter().find(|tid| *tid != job.pid).unwrap();
    lab.fails(
        &format!("perftap attach {thread}"),
        2,
        &[&format!("is a thread; attach to its process, {}", job.pid)],
    );
    lab.fails("perftap attach 999999999", 3, &["no process 999999999"]);
    if have_root() {
        let roots = bare_worker(&Lab::of(0));
        lab.fails(&format!("perftap attach {}", roots.pid), 1, &["another user", "as root"]);
    }
}

fn is_measured_from_outside(compiler: &str, build: &str, why: &str) {
    if !have_program(compiler) {
        return;
    }
    let lab = Lab::new();
    lab.sh(&format!("{compiler} {build} -O2 -pthread {} -o program 2> /dev/null", staged("worker.c")));
    lab.sh("printf '#!%s/program\\n' $PWD > script && chmod +x script");
    let mut job = lab.run("-- ./script");
    lab.start("");
    job.have_done("split 300");
    let window = lab.stop();
    assert!(window.share_under("heavy") > 0.5 && window.share_under("main") > 0.95, "{}", window.warnings());
    assert_says(&job.finish().err, &["measuring from outside", why]);
}

#[test]
fn run_goes_outside_for_a_static_program() {
    is_measured_from_outside("cc", "-static", "statically linked");
}

#[test]
fn run_goes_outside_for_musl() {
    is_measured_from_outside("musl-gcc", "", "musl");
}

#[test]
fn run_goes_outside_for_a_sanitized_program() {
    is_measured_from_outside("cc", "-fsanitize=address", "sanitizer");
}

#[test]
fn run_goes_outside_for_go() {
    if !have_program("go") {
        return;
    }
    let lab = Lab::new();
    lab.sh(&format!("go build -o spin {}", staged("spin.go")));
    let mut job = lab.run("-- ./spin");
    let window = lab.sample("", 300);
    assert!(window.share_under("main.grind") > 0.9 && window.whole_share() > 0.9, "{}", window.warnings());
    assert_says(&job.finish().err, &["measuring from outside", "Go program"]);
}

#[test]
fn a_job_that_becomes_static_is_named_and_can_be_attached() {
    let lab = Lab::new();
    lab.sh(&format!("cc -static -O2 -pthread {} -o static 2> /dev/null", staged("worker.c")));
    let mut job = lab.worker("--start");
    assert_eq!(job.ask("exec ./static"), "ready");
    lab.fails("perftap stop --timeout 0.2s", 4, &["loads no preloaded library", "perftap attach"]);
    assert_says(&lab.report()[0].warnings(), &["--outside"]);
    lab.sh(&format!("perftap attach {}", job.pid));
    lab.window("record --json --for 10ms").assert_complete();
}
