//! Ranks that wait for each other.

use perftap_tests::*;

use super::{rows_of, stuck_python};

fn run_stalls(lab: &Lab, variables: &str, ranks: u32, arguments: &str) -> Option<Job> {
    have_program("mpicc.openmpi").then(|| {
        let options = "--oversubscribe --bind-to none --mca btl vader,self --mca mpi_yield_when_idle 0";
        lab.run_with(variables, &format!("-- mpirun.openmpi {options} -np {ranks} {} {arguments}", stalls()))
    })
}

/// Ends the ranks, which are not in their launcher's process group.
fn end(lab: &Lab, mut job: Job) {
    lab.sh(": > done");
    assert_eq!(job.finish().status, 0);
}

#[test]
fn a_hung_rank_and_its_line_come_first_in_a_dump_of_two_nodes() {
    let Some(cluster) = Cluster::new() else { return };
    let id = cluster.submit(&format!("--wrap 'srun --mpi=pmix {} 2 hang'", stalls()));
    let expected = [
        format!("3 ranks wait in MPI_Allreduce < exchange ({})", place_of("stalls.c", "others wait here")),
        format!(
            "rank 2 on n2 differs: pthread_mutex_lock < write_checkpoint ({})",
            place_of("stalls.c", "hangs here")
        ),
    ];
    let dump = Dump::once_it_says(&cluster.lab, format!("--job {id}"), &[&expected[0], &expected[1]]);
    assert_eq!(Vec::from_iter(dump.summary().lines().take(2)), expected);
    assert_says(&dump.summary(), &["deadlock in rank 2 on n2"]);
}

#[test]
fn a_gloo_rank_that_is_deadlocked_in_python_is_named_with_its_line() {
    let Some(python) = conda_python("torch") else { return };
    let lab = Lab::new();
    let torchrun = format!(
        "{python} -m torch.distributed.run --nproc-per-node 3 --master-addr 127.0.0.1 --master-port {} --no-python",
        programs::free_port()
    );
    let line = format!("GLOO_SOCKET_IFNAME=lo exec {torchrun} {}", stuck_python(&python, "gloo"));
    let mut job = lab.spawn(&line);
    job.expect("ready");
    let (others, own) = (place_of("stuck.py", "others wait here"), place_of("stuck.py", "deadlocks here"));
    let dump = Dump::once_it_says(&lab, job.pid, &["2 ranks wait in all_reduce", &others, &own]);
    // torchrun gives each rank a process group of its own.
    for thread in
        dump.threads().iter().filter(|thread| thread["rank"].is_u64() && thread["tid"] == thread["pid"])
    {
        signal(thread["pid"].as_u64().unwrap() as u32, nix::sys::signal::Signal::SIGKILL);
    }
    assert_says(dump.summary().lines().nth(1).unwrap(), &["rank 1 on", "differs", "save_checkpoint", &own]);
}

#[test]
fn a_rank_that_sleeps_is_an_outlier_even_of_two() {
    let lab = Lab::new();
    let Some(job) = run_stalls(&lab, "", 2, "1 nap") else { return };
    let window = lab.sample("--off-cpu", 1000);
    end(&lab, job);
    let summary = lab.sh("perftap report").out;
    assert_says(&summary, &["rank 1 on", "kept the others waiting while it was blocked", "read_input"]);
    assert_says(rows_of(&summary, "Waiting in parallel calls")[0], &["MPI_Allreduce"]);
    let (outliers, call) = (&window["ranks"]["outliers"], &window["ranks"]["waits"][0]);
    assert!(outliers[0]["off_cpu"] == true && outliers[1].is_null(), "{outliers}");
    assert!(call["max_rank"] == 0 && call["max_share"].as_f64() > Some(0.5), "{call}");
}

#[test]
fn serial_work_is_found_although_openmp_spins() {
    let lab = Lab::new();
    let Some(job) = run_stalls(&lab, "OMP_WAIT_POLICY=active", 3, "1 serial") else { return };
    let window = lab.sample("", 4000);
    end(&lab, job);
    let (outliers, summary) = (&window["ranks"]["outliers"], lab.sh("perftap report").out);
    assert!(outliers[0]["rank"] == 1 && outliers[1].is_null(), "{summary}");
    assert_eq!(outliers[0]["functions"][0]["name"], "assemble");
    assert_says(&rows_of(&summary, "Waiting in parallel calls").join(" "), &["OpenMP", "MPI_Allreduce"]);
}
