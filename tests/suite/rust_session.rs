//! The Rust library's `Session`: schedules, triggers, the flight recorder, and clusters.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use perftap::records::Window;
use perftap::{Cluster, Error, Options, Recording, Schedule, Session};
use perftap_tests::{Lab, assert_near, assert_says, linked_host, until, wait_until};

const SHORT: Duration = Duration::from_millis(50);
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

/// On a crowded test machine, `srun` alone can take longer than the default timeout.
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(30);

/// Set for the copy of this test program that runs on a cluster's head node.
const ON_HEAD_NODE: &str = "TEST_IS_ON_HEAD_NODE";

/// Waits until the session's schedule has run out and `last` has closed, and returns all windows on disk.
fn wait_for_windows(session: &mut Session, last: u32) -> Vec<Window> {
    wait_until("the schedule has run out", || {
        let status = session.status().unwrap();
        status.pending.is_none()
            && status.last_window >= Some(last)
            && status.agents.iter().all(|agent| agent.state == "idle")
    });
    until("the windows are complete", || {
        let windows = Recording::open(session.output()).ok()?.windows;
        (windows.last()?.index >= last && windows.iter().all(|window| window.complete)).then_some(windows)
    })
}

fn page_faults(window: &Window) -> u64 {
    window.counters["page-faults"].value.unwrap()
}

#[track_caller]
fn assert_usage_error<T: std::fmt::Debug>(outcome: Result<T, Error>, phrase: &str) {
    match outcome {
        Err(Error::Usage(message)) => assert_says(&message, &[phrase]),
        other => panic!("expected a usage error that says {phrase:?}, got {other:?}"),
    }
}

#[test]
fn a_repeating_schedule_keeps_only_its_latest_windows() {
    let lab = Lab::own();
    let _job = lab.worker("");
    let mut session = Session::open(&lab.session).unwrap();
    let schedule = Schedule::new().every(Duration::from_millis(400)).count(4).keep(2);
    session.schedule(&schedule, &Options::new().label("cycle").duration(SHORT)).unwrap();
    wait_for_windows(&mut session, 4);
    let windows = until("the oldest windows are removed", || {
        Recording::open(session.output()).ok().map(|recording| recording.windows).filter(|all| all.len() == 2)
    });
    let found: Vec<_> = windows.iter().map(|window| (window.index, window.label.as_deref())).collect();
    assert_eq!(found, [(3, Some("cycle")), (4, Some("cycle"))]);
}

#[test]
fn a_window_opens_at_its_time() {
    let lab = Lab::own();
    let _job = lab.worker("");
    let mut session = Session::open(&lab.session).unwrap();
    let time = SystemTime::now() + 2 * SECOND;
    session.schedule(&Schedule::new().at(time), &Options::new().duration(SHORT)).unwrap();
    let start = Duration::from_nanos(wait_for_windows(&mut session, 1)[0].start_unix_ns.unwrap());
    assert!(SystemTime::UNIX_EPOCH + start + Duration::from_millis(1) >= time);
}

#[test]
fn a_pending_schedule_is_shown_refuses_a_second_and_is_cancelled_by_stop() {
    let lab = Lab::own();
    let _job = lab.worker("");
    let mut session = Session::open(&lab.session).unwrap();
    let earlier = session.record(SHORT, &Options::new()).unwrap();
    session.schedule(&Schedule::new().after(HOUR), &Options::new().label("late")).unwrap();

    let pending = session.status().unwrap().pending.unwrap();
    assert_eq!((pending.label.as_deref(), pending.fired, pending.count), (Some("late"), 0, Some(1)));
    assert_says(&lab.sh("perftap status").out, &["pending a window in 59m"]);
    let second = session.schedule(&Schedule::new().after(SHORT), &Options::new());
    assert!(
        matches!(&second, Err(Error::Failed(message)) if message.contains("pending already")),
        "{second:?}"
    );

    assert_eq!(session.stop(), Ok(None));
    assert_eq!(session.status().unwrap().pending, None);
    assert_eq!(session.stop(), Ok(None));
    assert_eq!(Recording::open(session.output()).unwrap().windows, [earlier]);
}

#[test]
fn a_condition_opens_a_window_only_once_it_holds() {
    let lab = Lab::own();
    let mut job = lab.worker("");
    let mut session = Session::open(&lab.session).unwrap();
    session.schedule(&Schedule::new().when("page-faults > 5000"), &Options::new().frequency(0)).unwrap();
    job.have_done("nap 300");
    assert_eq!(session.status().unwrap().last_window, None);
    wait_until("the condition has fired", || {
        job.have_done("touch 5000");
        session.status().unwrap().agents[0].state == "measuring"
    });
    job.have_done("touch 3000");
    assert!(page_faults(&session.stop().unwrap().unwrap()) >= 3000);
}

#[test]
fn a_window_opens_at_the_nth_entry_of_a_region() {
    let lab = Lab::own();
    let mut job = lab.run(&format!("-- {}", linked_host("regions.c")));
    let mut session = Session::open(&lab.session).unwrap();
    session.schedule(&Schedule::new().at_region("step", 100), &Options::new()).unwrap();
    job.have_done("steps 99");
    assert_eq!(session.status().unwrap().agents[0].state, "waiting");
    job.have_done("steps 3");
    let window = session.stop().unwrap().unwrap();
    assert_eq!(window.regions.iter().find(|region| region.path == ["step"]).unwrap().calls, 3);
}

#[test]
fn a_snapshot_saves_what_the_flight_recorder_holds() {
    let lab = Lab::own();
    let mut job = lab.worker("");
    let mut session = Session::open(&lab.session).unwrap();
    assert!(matches!(session.snapshot(None), Err(Error::Failed(_))));
    session.schedule(&Schedule::new().last(60 * SECOND), &Options::new()).unwrap();
    assert_eq!(session.status().unwrap().pending.unwrap().last_ns, Some(60_000_000_000));
    job.have_done("touch 5000");

    assert_usage_error(session.snapshot(Some(" ")), "cannot be empty");
    let first = session.snapshot(Some("stall")).unwrap();
    assert!(first.complete && first.index == 1 && first.label.as_deref() == Some("stall"));
    assert_near(page_faults(&first), 5000, 0.05);
    assert_eq!(session.snapshot(None).unwrap().index, 2);

    assert_eq!(session.stop(), Ok(None));
    assert_eq!(Recording::open(session.output()).unwrap().windows[0], first);
}

#[test]
fn a_bad_schedule_is_refused_with_its_cause() {
    let lab = Lab::own();
    let _job = lab.worker("");
    let mut session = Session::open(&lab.session).unwrap();
    let (new, open_ended, timed) = (Schedule::new, Options::new(), Options::new().duration(SECOND));
    for (schedule, options, phrase) in [
        (new(), &timed, "waits for nothing"),
        (new().at(SystemTime::UNIX_EPOCH), &timed, "has passed"),
        (new().at(SystemTime::now() + 24 * 365 * 1000 * HOUR), &timed, "too far ahead"),
        (new().at(SystemTime::now() + HOUR).after(HOUR), &timed, "choose one"),
        (new().every(HOUR), &open_ended, "add --for"),
        (new().every(SECOND), &timed, "shorter than --every"),
        (new().every(Duration::ZERO).last(SECOND), &open_ended, "10ms or more"),
        (new().every(HOUR).when("cpus > 1"), &timed, "exclude each other"),
        (new().every(HOUR).keep(0), &timed, "1 to 4096"),
        (new().after(HOUR).count(3), &timed, "fires again"),
        (new().after(HOUR), &Options::new().duration(Duration::ZERO), "above zero"),
        (new().when("cpus <"), &timed, "it ends where"),
        (new().when("cpsu < 1"), &timed, "unknown event"),
        (new().at_region("step", 0), &timed, "count from 1"),
        (new().at_region("", 1), &timed, "1 to 255 bytes"),
        (new().last(SECOND), &timed, "leave out --for"),
        (new().last(Duration::ZERO), &open_ended, "above zero"),
    ] {
        assert_usage_error(session.schedule(&schedule, options), phrase);
    }
    assert!(session.status().unwrap().pending.is_none() && !lab.output().exists());
}

#[test]
fn a_bad_cluster_is_refused_before_anything_starts() {
    assert_usage_error(Session::connect(&Cluster::job("first")), "not a Slurm job's id");
    assert_usage_error(Session::connect(&Cluster::hosts("n[1-")), "not closed");
    assert_usage_error(Session::connect(&Cluster::hosts("")), "names no host");
}

/// Runs `body` on the head node of a private cluster, whose job 1 has four idle ranks on n1 and n2.
///
/// The head node has its own namespaces, so a copy of this program runs the test `name` again there. That
/// copy links the library and is not `perftap`, just as a user's program.
fn on_head_node(name: &str, body: impl FnOnce()) {
    if std::env::var_os(ON_HEAD_NODE).is_some() {
        return body();
    }
    let Some(cluster) = perftap_tests::Cluster::new() else { return };
    cluster.submit_idle();
    let (program, copy) = (std::env::current_exe().unwrap(), cluster.lab.path("suite"));
    cluster.site.sh(&format!("install -m 755 '{}' '{}'", program.display(), copy.display()));
    let ran = cluster.lab.sh(&format!("{ON_HEAD_NODE}=1 ./suite --exact rust_session::{name}"));
    assert_says(&ran.out, &["1 passed"]);
    assert_eq!(ran.err, "", "the library must print nothing");
}

/// Returns the rank, the host and the state of each agent.
fn agents(session: &mut Session) -> Vec<String> {
    let agents = session.status().unwrap().agents;
    agents.iter().map(|agent| format!("{} {} {}", agent.rank.unwrap(), agent.host, agent.state)).collect()
}

fn all_ranks(state: &str) -> [String; 4] {
    ["0 n1", "1 n1", "2 n2", "3 n2"].map(|rank| format!("{rank} {state}"))
}

#[track_caller]
fn assert_has_every_rank(window: &Window) {
    let ranks: BTreeSet<u32> = window.processes.iter().filter_map(|process| process.rank).collect();
    assert!(window.complete && ranks == BTreeSet::from([0, 1, 2, 3]), "{window:?}");
}

#[test]
fn a_program_commands_every_node_of_a_slurm_job() {
    on_head_node("a_program_commands_every_node_of_a_slurm_job", || {
        assert!(matches!(Session::connect(&Cluster::job("77")), Err(Error::NoSession(_))));
        let job = Cluster::job("1").timeout(CLUSTER_TIMEOUT);
        let mut session = Session::connect(&job).unwrap();
        assert_eq!(session.name(), "slurm-1");
        assert_usage_error(session.start(&Options::new().events("nonsense")), "nonsense");

        assert_eq!(session.start(&Options::new().label("all")), Ok(1));
        assert_eq!(agents(&mut session), all_ranks("measuring"));
        let first = session.stop().unwrap().unwrap();
        assert_has_every_rank(&first);
        assert_eq!(session.stop(), Ok(None));

        session.schedule(&Schedule::new().last(SECOND), &Options::new()).unwrap();
        assert_eq!(agents(&mut session), all_ranks("waiting"));
        let second = session.snapshot(Some("then")).unwrap();
        assert_has_every_rank(&second);
        assert_eq!(Recording::open(session.output()).unwrap().windows, [first, second]);

        session.exit().unwrap();
        assert!(matches!(Session::connect(&job), Err(Error::NoSession(_))));
    });
}

#[test]
fn a_program_commands_hosts_and_may_go_on_without_one() {
    on_head_node("a_program_commands_hosts_and_may_go_on_without_one", || {
        // The head node has no sshd, so it never answers.
        let hosts = Cluster::hosts("n[1-2],head").session("slurm-1").timeout(CLUSTER_TIMEOUT);
        let mut session = Session::connect(&hosts).unwrap();
        let refused = session.start(&Options::new());
        assert!(
            matches!(&refused, Err(Error::NoAnswer(message)) if message.contains("head: ssh")),
            "{refused:?}"
        );

        session.set_partial(true);
        assert_eq!(agents(&mut session), all_ranks("idle"));
        assert_has_every_rank(&session.record(SHORT, &Options::new()).unwrap());
        session.schedule(&Schedule::new().after(SHORT), &Options::new().duration(SHORT)).unwrap();
        let windows = wait_for_windows(&mut session, 2);
        assert_eq!(windows.len(), 2);
        assert_has_every_rank(&windows[1]);
    });
}
