//! Tests jobs with a rank on each CPU of a large node, and jobs that were launched without perftap.

use perftap_tests::*;
use serde_json::Value;

/// On a crowded test machine, `srun` alone can take longer than the default.
const JOB: &str = "--job 1 --timeout 30s";

fn agents(status: &Value) -> &[Value] {
    status["agents"].as_array().unwrap()
}

fn ranks(status: &Value) -> Vec<u64> {
    agents(status).iter().filter_map(|agent| agent["rank"].as_u64()).collect()
}

fn steps_of_perftap(lab: &Lab) -> usize {
    lab.sh("squeue --steps --noheader --format %j").out.matches("perftap").count()
}

/// `PERFTAP_TEST_ROUNDS` repeats the verbs.
#[test]
fn every_verb_reaches_128_ranks_on_each_node() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    let rank = "perftap run -F 0 -- sh -c 'echo ready; exec sleep 3000'";
    cluster.submit(&format!("--ntasks 256 --overcommit --wrap \"srun --overcommit {rank}\""));
    cluster.wait_for_ranks(JOB, 256);
    let rounds = std::env::var("PERFTAP_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    for _ in 0..rounds {
        for (nodes, session) in [(JOB, ""), ("--hosts n1,n2 --timeout 30s", "-s slurm-1")] {
            let perftap = |verb: &str| format!("perftap {verb} {nodes} {session}");
            let assert_measures_all = |verb: &str| {
                let window = Window::all(&lab.json(&perftap(&format!("{verb} --json")))).remove(0);
                window.assert_complete();
                assert_eq!(window["ranks"]["measured"], 256, "{verb} {nodes}");
            };
            assert_eq!(ranks(&lab.json(&perftap("status --json"))), Vec::from_iter(0..256));
            assert_says(
                &lab.sh(&format!("perftap ls {nodes}; perftap clean {nodes}")).out,
                &["slurm-1 256 idle"],
            );
            lab.sh(&perftap("arm"));
            lab.sh(&perftap("start"));
            assert_measures_all("stop");
            assert_measures_all("record --for 0.1s");
            lab.sh(&perftap("start --last 1s"));
            assert_measures_all("snapshot");
            lab.sh(&perftap("stop"));
        }
    }
    lab.sh(&format!("perftap exit {JOB}"));
    lab.fails(&format!("perftap status {JOB}"), 3, &["has ended with `perftap exit`"]);
}

#[test]
fn status_joins_the_responses_of_a_thousand_nodes() {
    let lab = Lab::new();
    let _job = lab.worker("");
    let status = lab.json(&format!("{} perftap status {JOB} --json", simulate_nodes(&lab, 1000)));
    assert_eq!(ranks(&status), Vec::from_iter(0..128_000));
    assert_eq!(agents(&status)[127_999]["host"], "n1000");
}

#[test]
fn attach_gives_each_rank_of_a_running_job_an_agent() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit(&format!("--wrap \"srun --mpi=pmix sh -c '{} 2; true'\"", solver("openmpi")));
    assert_says(&lab.sh(&format!("perftap attach {JOB}")).err, &["slurm-1 has 4 ranks on 2 nodes"]);
    // A second attach adds no agent, and leaves no second step.
    let status = lab.json(&format!("perftap attach {JOB} --json"));
    assert_eq!((ranks(&status), agents(&status).len()), (vec![0, 1, 2, 3], 4));
    wait_until("one step holds the agents", || steps_of_perftap(lab) == 1);

    lab.sh(&format!("perftap start {JOB}"));
    let report = || Window::all(&lab.json("perftap report --job 1 --json")).remove(0);
    wait_until("there are enough samples", || {
        lab.window("report perftap-slurm-1 --json").function("relax", "self") > 600
    });
    lab.sh(&format!("perftap stop {JOB}"));
    let window = report();
    window.assert_complete();
    assert_eq!(
        (&window["ranks"]["measured"], &window["ranks"]["outliers"][0]["rank"]),
        (&4.into(), &2.into())
    );

    lab.sh(&format!("perftap record {JOB} --for 100ms"));
    let diff = lab.json("perftap diff perftap-slurm-1 1 2 --json");
    // In another directory, only the nodes can tell where the recording is.
    assert_eq!(lab.json("cd / && perftap diff --job 1 1 2 --json"), diff);
    lab.fails("perftap diff --job 1 perftap-slurm-1 1 2", 2, &["not both"]);

    lab.sh(&format!("perftap exit {JOB}"));
    wait_until("the step has ended with the agents", || steps_of_perftap(lab) == 0);
    assert!(cluster.is_running(1));
    assert_eq!(report(), window);
    assert_eq!(lab.json("perftap diff --job 1 1 2 --json"), diff);
}

#[test]
fn attach_passes_over_launchers_and_does_not_keep_the_job_from_ending() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    std::fs::write(lab.path("rank.sh"), "echo ready; until [ -e done ]; do sleep 0.1; done").unwrap();
    let launcher = format!("python3 {} 2 sh rank.sh", staged("launcher.py"));
    cluster.submit(&format!("--wrap 'srun --ntasks 2 --ntasks-per-node 1 {launcher}; srun echo next'"));
    wait_until("every rank is there", || lab.sh("grep -c ready slurm-1.out").out == "4\n");
    let status = lab.json(&format!("perftap attach {JOB} -s named -o out -e page-faults --json"));
    assert_eq!((ranks(&status), agents(&status).len()), (vec![0, 1, 2, 3], 4));
    lab.sh(&format!("perftap start {JOB}; : > done"));
    wait_until("the job has ended", || !cluster.is_running(1));
    assert_eq!(lab.sh("grep -c next slurm-1.out").out, "4\n");
    let window = lab.window("report out --json");
    assert!(window["ranks"]["measured"] == 4 && window["counters"]["page-faults"]["value"].is_u64());
    lab.fails(&format!("perftap attach {JOB}"), 3, &["job 1 has ended"]);
}

#[test]
fn attach_measures_the_batch_script_of_a_job_with_no_ranks() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    cluster.submit("--wrap 'echo ready; sleep 600'");
    lab.fails(&format!("perftap attach {JOB} -e page-fualts"), 2, &["page-fualts"]);
    assert_says(&lab.sh(&format!("perftap attach {JOB}")).err, &["no ranks", "1 agent on 1 node"]);
    assert_eq!(lab.window(&format!("record {JOB} --for 0.1s --json")).list("processes").len(), 2);

    lab.sh("scancel $(squeue --steps --noheader --format '%i %j' | grep perftap | cut -d' ' -f1)");
    wait_until("the agent has ended with its step", || {
        lab.try_to(&format!("perftap status {JOB}")).status == 3
    });
    assert!(cluster.is_running(1));
}

#[test]
fn a_stall_on_one_node_saves_the_flight_recorders_of_all() {
    let Some(cluster) = Cluster::new() else { return };
    let lab = &cluster.lab;
    let work = "echo ready; until [ -e stall-$SLURM_PROCID ]; do :; done; exec sleep 600";
    std::fs::write(lab.path("rank.sh"), work).unwrap();
    cluster.submit("--ntasks 2 --wrap 'srun --ntasks-per-node 1 perftap run -- sh rank.sh'");
    cluster.wait_for_ranks(JOB, 2);
    let status = || lab.try_to(&format!("perftap status {JOB}")).out;
    let trigger = "--last 5s --when 'cpus < 0.01 for 2s' --label stall";
    let mut recorder = lab.spawn(&format!("exec perftap record {JOB} {trigger} --json"));
    wait_until("the flight recorders run", || status().contains("waiting"));
    lab.sh(": > stall-1");
    let ran = recorder.finish();
    assert_eq!(ran.status, 0, "{}", ran.err);
    assert_says(&ran.err, &["has fired on n2"]);
    let saved = ran.windows().remove(0);
    saved.assert_complete();
    assert!(saved["ranks"]["measured"] == 2 && saved["label"] == "stall");
    // The window that the node has saved by itself says why.
    assert_says(lab.window("report --job 1 -w 1 --json")["trigger"].as_str().unwrap(), &["rank 1 on n2"]);
    assert_says(&status(), &["idle after window 2"]);
}

#[test]
fn a_session_that_is_out_of_reach_is_explained() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.submit_idle();
    let as_root = |node: &str, line: &str| {
        cluster.on(node, &format!("unset PERFTAP_SESSION; {line} 2>&1 || echo status $?")).out
    };
    let advice = "sudo -u '#65534' perftap status";
    assert_says(&as_root("n1", "perftap status -s slurm-1"), &[advice, "-s slurm-1", "status 3"]);
    assert_says(&as_root("n1", "perftap status"), &[advice, "-s slurm-1", "status 3"]);
    assert_says(&as_root("head", &format!("perftap status {JOB}")), &[advice, "--job 1", "status 4"]);
    // The test's nodes share their processes but not /dev/shm, as a job and a login do under job_container/tmpfs.
    cluster.lab.fails("perftap status -s slurm-1", 3, &["a /dev/shm of its own", "--job ID"]);
}
