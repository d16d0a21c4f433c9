//! Windows over whole CPUs, checked on counts and on our own job's samples.

use perftap_tests::*;

/// A CPU belongs to one window at a time, and has few debug registers, so these tests run one at a time.
pub fn take_turn() -> Lock {
    Lock::machine_wide("whole-cpus")
}

/// Returns `None`, with the test skipped, without root.
fn turn() -> Option<Lock> {
    have_root().then(take_turn)
}

/// A session with no job ends only with `exit`.
struct Jobless(Lab);

impl Jobless {
    fn new(options: &str) -> Self {
        let lab = Lab::of(0);
        lab.sh(&format!("perftap attach {options}"));
        Self(lab)
    }
}

impl Drop for Jobless {
    fn drop(&mut self) {
        self.0.try_to("perftap exit");
    }
}

fn last_cpu() -> usize {
    std::thread::available_parallelism().unwrap().get() - 1
}

#[test]
fn counts_and_samples_whatever_runs_on_each_cpu() {
    let Some(_turn) = turn() else { return };
    let session = Jobless::new("-a");
    let lab = &session.0;
    let mut job = lab.launch(&format!("exec taskset -c {} {}", last_cpu(), host("worker")));
    // No other process writes to that address.
    let event = format!("mem:{}:w:u", job.ask("address"));
    lab.start(&format!("-e page-faults,{event}"));
    job.have_all_done(&["poke 1234", "touch 100000", "split 300"]);
    let window = lab.stop();
    window.assert_complete();

    let of_cpus = |name: &str| {
        window
            .list("cpus")
            .iter()
            .map(|cpu| cpu["counters"][name]["value"].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!((of_cpus(&event)[last_cpu()], window.count(&event)), (1234, 1234));
    assert!(of_cpus("page-faults")[last_cpu()] >= 100_000);
    assert_eq!(of_cpus("page-faults").iter().sum::<u64>(), window.count("page-faults"));
    assert!(window["start_skew_ns"].as_u64() > Some(0) && window["stop_skew_ns"].as_u64() > Some(0));
    assert!(window["metrics"]["cpus"].as_f64().unwrap() > 0.2);

    let ours = window.list("processes").iter().find(|process| process["pid"] == job.pid).unwrap();
    assert!(ours["command"] == "worker" && ours["samples"].as_u64() > Some(250));
    assert!(
        lab.sh("perftap export --format folded | grep '^worker;_start;.*;touch;.*handle_mm_fault'")
            .out
            .lines()
            .count()
            > 0
    );
    assert_says(&lab.sh("perftap report").out, &["CPUs (started within", "CPU busy page-faults", " all "]);
}

#[test]
fn a_cpu_belongs_to_one_window_at_a_time() {
    let Some(_turn) = turn() else { return };
    let (holder, other) = (Jobless::new("-C 0 -F 0"), Jobless::new("-a -F 0"));
    holder.0.start("");
    other.0.fails(
        "perftap start",
        1,
        &["no window was opened", "CPU 0 is being measured by", &holder.0.session],
    );
    assert_eq!(other.0.agents()[0].1, "idle");
    if last_cpu() > 0 {
        assert_eq!(other.0.window("record --json --for 1ms -C 1").list("cpus")[0]["cpu"], 1);
    }
    assert_eq!(holder.0.stop().list("cpus").len(), 1);
    other.0.start("");

    // Killing the agent that has claimed a CPU releases the claim.
    let agent = other.0.agents()[0].0;
    signal(agent, nix::sys::signal::Signal::SIGKILL);
    wait_until("the agent has gone", || holder.0.try_to("perftap start").status == 0);
}

#[test]
fn several_agents_count_a_cpu_once() {
    let Some(_turn) = turn() else { return };
    let lab = Lab::of(0);
    let mut jobs = [lab.worker(""), lab.worker("")];
    let event = format!("mem:{}:w:u", jobs[1].ask("address"));
    lab.start(&format!("-a -F 0 -e {event}"));
    jobs[1].have_done("poke 500");
    assert_eq!(lab.stop().count(&event), 500);
}

#[test]
fn without_the_privilege_the_message_names_it() {
    let lab = Lab::new();
    if std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap().trim().parse::<i32>().unwrap()
        <= 0
    {
        return say_skipped("here every user may measure whole CPUs");
    }
    let phrases = ["root, CAP_PERFMON, or kernel.perf_event_paranoid at 0"];
    lab.fails("perftap attach -a", 1, &phrases);
    lab.fails("perftap attach", 2, &["a PID, or whole CPUs"]);
    let _job = lab.worker("");
    lab.fails("perftap start -C 0", 1, &phrases);
    assert_eq!(lab.window("record --json --for 1ms")["index"], 1);
}
