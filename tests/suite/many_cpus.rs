//! Nodes with many CPUs and many ranks: who is sampled, what is said of the rest, and where the agent runs.

use std::collections::BTreeSet;
use std::fs;

use perftap_common::cpus::{parse_list, spell};
use perftap_common::process::field;
use perftap_tests::*;
use serde_json::json;

fn allowed_cpus(task: &str) -> BTreeSet<u32> {
    let status = fs::read_to_string(format!("/proc/{task}/status")).unwrap();
    parse_list(field(&status, "Cpus_allowed_list").unwrap()).unwrap()
}

/// Returns `tests/hosts/openmp.c`, linked with the library.
fn linked_openmp_host() -> String {
    let _ = std::os::unix::fs::symlink("openmp.c", staged("openmp-linked.c"));
    let libraries =
        "$(PKG_CONFIG_PATH=$(./perftap lib-path --include-dir) pkg-config --cflags --libs perftap)";
    compile("openmp-linked.c", "cc -fopenmp -DLINKED", libraries)
}

#[test]
fn the_agent_has_the_cpus_that_the_job_was_launched_with_and_not_the_openmp_masters() {
    let all = allowed_cpus("thread-self");
    if !have(all.len() > 1, "two CPUs") {
        return;
    }
    let openmp = compile("openmp.c", "cc -fopenmp", "");
    for given in [all.clone(), all.iter().copied().skip(1).collect()] {
        let taskset = format!("taskset -c {}", spell(&given));
        for command in [
            format!("{taskset} perftap run -- {openmp}"),
            format!("perftap run -- {taskset} {openmp}"),
            format!("{taskset} env LD_PRELOAD=$(perftap lib-path) {openmp}"),
            format!("{taskset} {}", linked_openmp_host()),
        ] {
            let lab = Lab::new();
            let mut job = lab.spawn(&format!("OMP_PROC_BIND=true exec {command}"));
            job.expect("ready");
            lab.start("");
            assert_eq!(allowed_cpus(&job.pid.to_string()).len(), 1, "{command}");
            let agents: Vec<u32> = job.threads().into_iter().filter(|tid| *tid != job.pid).collect();
            assert!(agents.len() >= 2, "{command}: {agents:?}");
            for tid in agents {
                assert_eq!(allowed_cpus(&format!("{}/task/{tid}", job.pid)), given, "{command}");
            }
        }
    }
}

/// Starts `tests/hosts/worker.c` as each rank of a job, after the shell commands that `setup` gives for it.
fn start_ranks(lab: &Lab, count: u32, setup: impl Fn(u32) -> String) -> Vec<Job> {
    let start = |rank| {
        let variables = format!("export OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE={count}");
        let mut job = lab.spawn(&format!("{variables}; {} perftap run -- {}", setup(rank), host("worker")));
        job.expect("ready");
        job
    };
    (0..count).map(start).collect()
}

/// Returns the one line of `text` that says what is not sampled.
#[track_caller]
fn warning_in(text: &str) -> &str {
    let warnings: Vec<&str> = text.lines().filter(|line| line.contains(" not sampled (")).collect();
    let [warning] = warnings[..] else { panic!("there is not one warning in:\n{text}") };
    warning.trim_start_matches("perftap: ")
}

/// Returns the start of a command whose `perf_event_open` is refused, as in a container.
fn without_perf_events() -> String {
    format!("{} perf_event_open=1 --", host("confine"))
}

#[test]
fn every_verb_names_the_ranks_that_are_not_sampled_in_one_warning() {
    let lab = Lab::new();
    let setup = |rank| {
        if [1, 3, 4].contains(&rank) { format!("exec {}", without_perf_events()) } else { "exec".into() }
    };
    let mut ranks = start_ranks(&lab, 5, setup);
    let armed = lab.sh("perftap arm").err;
    let warning = warning_in(&armed);
    assert_says(warning, &["3 of 5 ranks are not sampled (ranks 1,3-4): ", "seccomp"]);
    assert_eq!(lab.json("perftap start --json")["warnings"], json!([warning]));
    assert_eq!(lab.json("perftap status --json")["warnings"], json!([warning]));
    ranks[0].have_done("split 50");

    let window = lab.stop();
    assert_eq!(warning_in(&window.warnings()), warning);
    let [unsampled] = window.list("unsampled") else { panic!("{}", window["unsampled"]) };
    assert_eq!((&unsampled["rank_count"], &unsampled["ranks"]), (&json!(3), &json!([1, 3, 4])));
    assert_says(&lab.sh("perftap report").out, &[warning, "heavy"]);
    assert_eq!(lab.json("perftap status --json")["warnings"], json!([]));

    for verb in ["record --for 10ms", "start", "start --last 1s"] {
        assert_eq!(warning_in(&lab.sh(&format!("perftap {verb}")).err), warning);
        lab.sh("perftap stop");
    }
    assert_eq!(lab.json("perftap start --json -F 0")["warnings"], json!([]));
    assert!(lab.stop().list("unsampled").is_empty());
}

#[test]
fn a_recorded_command_that_is_not_sampled_is_told_so_before_it_runs() {
    let line = format!("PMI_RANK=7 {} perftap record -- sh -c 'echo running >&2'", without_perf_events());
    let said = Lab::new().sh(&line).err;
    assert!(said.starts_with("perftap: rank 7 is not sampled: "), "{said}");
}

#[test]
fn the_unsampled_ranks_of_all_nodes_are_named_in_one_warning() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    let rank = format!(
        "case $SLURM_PROCID in 1|2) set -- {};; esac; exec \"$@\" perftap run -- sleep 600",
        without_perf_events()
    );
    fs::write(lab.path("rank.sh"), rank).unwrap();
    cluster.submit("--wrap 'echo ready; srun sh rank.sh'");
    wait_until("every rank is there", || lab.try_to("perftap status --job 1").out.contains(": 4 ranks"));
    for nodes in ["--job 1 --timeout 30s", "--hosts n1,n2 -s slurm-1 --timeout 30s"] {
        for verb in ["arm", "start", "record --for 10ms"] {
            let said = lab.sh(&format!("perftap {verb} {nodes}")).err;
            assert_says(warning_in(&said), &["2 of 4 ranks are not sampled (ranks 1-2): ", "seccomp"]);
            if verb == "start" {
                assert_eq!(
                    warning_in(&lab.window(&format!("stop --json {nodes}")).warnings()),
                    warning_in(&said)
                );
            }
        }
    }
}
