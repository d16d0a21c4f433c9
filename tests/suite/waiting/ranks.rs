//! Ranks that wait for each other.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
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
fn a_session_is_dumped_over_ssh_and_a_silent_host_is_named() {
    let Some(cluster) = Cluster::new() else { return };
    cluster.submit_idle();
    let dump = Dump::once_it_says(&cluster.lab, "--hosts n1,n2", &["4 ranks wait in", "sleep"]);
    assert_eq!(dump.threads().iter().filter(|thread| thread["host"] == "n2").count(), 2);
    let partial = cluster.lab.try_to("perftap dump --hosts n1,head");
    assert_says(&partial.out, &["2 ranks wait in", "Not seen", "head"]);
}

/// Three ranks of `stuck.py` under torchrun.
struct Torchrun(Job);

impl Torchrun {
    fn start(lab: &Lab, launcher: &str, function: &str) -> Option<Self> {
        let python = conda_python("torch")?;
        let options =
            format!("--nproc-per-node 3 --master-addr 127.0.0.1 --master-port {}", programs::free_port());
        let mut torchrun = Self(lab.spawn(&format!(
            "GLOO_SOCKET_IFNAME=lo exec {launcher} {python} -m torch.distributed.run {options} --no-python {}",
            stuck_python(&python, function)
        )));
        torchrun.0.expect("ready");
        Some(torchrun)
    }
}

impl Drop for Torchrun {
    /// Each rank has a process group of its own, so it would outlive the job.
    fn drop(&mut self) {
        let children = std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.0.pid));
        for child in children.unwrap_or_default().split_whitespace() {
            let _ = kill(Pid::from_raw(child.parse().unwrap()), Signal::SIGKILL);
        }
    }
}

#[test]
fn a_rank_whose_slow_input_holds_up_distributed_data_parallel_is_an_outlier() {
    let lab = Lab::new();
    let Some(_job) = Torchrun::start(&lab, "perftap run --", "slow_input") else { return };
    let summary = lab.sh("perftap record --off-cpu --for 3s").out;
    assert_says(&summary, &["rank 2 on", "kept the others waiting while it was blocked", "load"]);
    assert_says(rows_of(&summary, "Waiting in parallel calls")[0], &["DistributedDataParallel"]);
}

#[test]
fn a_gloo_rank_that_is_deadlocked_in_python_is_named_with_its_line() {
    let lab = Lab::new();
    let Some(Torchrun(job)) = &Torchrun::start(&lab, "", "gloo") else { return };
    let (others, own) = (place_of("stuck.py", "others wait here"), place_of("stuck.py", "deadlocks here"));
    let dump = Dump::once_it_says(&lab, job.pid, &["2 ranks wait in all_reduce", &others, &own]);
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
