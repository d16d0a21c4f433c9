//! Nodes with many CPUs and many ranks: who is sampled, what is said of the rest, and where the agent runs.

use std::collections::BTreeSet;
use std::fs;

use perftap_common::cpus::{parse_list, spell};
use perftap_common::process::field;
use perftap_tests::*;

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
