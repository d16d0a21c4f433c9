//! Stories in which a session takes windows while its flight recorder runs.

use perftap_common::control::Activity::{Idle, Measuring, Waiting};
use perftap_common::control::{Begins, ScheduleKind, StartRequest, Timing};
use perftap_common::rank::Rank;
use perftap_common::recording::WindowNumber;
use perftap_common::spec::SpecChanges;

use super::agent::{Part, Probe};
use super::simulation::{Simulation, at_entry, when};
use super::world::MS;

fn on(condition: &str) -> Timing {
    Timing { trigger: when(condition), ..Timing::default() }
}

fn timed(ms: u64) -> StartRequest {
    StartRequest { duration_ns: Some(ms * MS), ..StartRequest::default() }
}

fn schedules(session: &Simulation) -> [bool; 2] {
    let wanted = session.board.wanted().unwrap();
    ScheduleKind::ALL.map(|kind| wanted.schedule(kind).is_some())
}

#[test]
fn a_snapshot_has_the_windows_that_took_the_recorders_place_whichever_came_first() {
    for is_recorder_first in [false, true] {
        let mut session = Simulation::with_agents(2);
        for is_recorder in [is_recorder_first, !is_recorder_first] {
            match is_recorder {
                true => session.record_last(Timing::default()).unwrap(),
                false => session.schedule(session.every(1000, None), 300).unwrap(),
            }
            session.run_for(10);
        }
        session.run_for(2100);
        assert_eq!(session.activities(), [Measuring, Measuring]);
        session.snapshot().unwrap();
        session.run_for(500);
        session.snapshot().unwrap();
        let parts = [Part::Probe, Part::Window(1), Part::Probe, Part::Window(2), Part::Probe];
        assert_eq!(session.agents[1].executor.log.snapshots, [&parts[..4], &parts[..]]);
        assert_eq!(session.whole_windows(), [1, 2, 3, 4]);
        session.assert_recovers();
        assert_eq!((schedules(&session), session.activities()), ([false, false], vec![Idle, Idle]));
    }
}

#[test]
fn each_keeps_its_own_windows_and_the_recorder_outlasts_the_schedule() {
    let mut session = Simulation::with_agents(2);
    session.schedule(Timing { count: Some(4), ..session.every(1000, Some(2)) }, 500).unwrap();
    session.record_last(Timing { keep: Some(1), ..Timing::default() }).unwrap();
    session.run_for(200);
    for _ in 0..3 {
        session.run_for(1000);
        session.snapshot().unwrap();
    }
    session.run_for(5000);
    // The schedule has had 1, 3, 5 and 7.
    assert_eq!((session.windows(), schedules(&session)), (vec![5, 6, 7], [false, true]));
    assert_eq!(session.activities(), [Waiting, Waiting]);
    session.snapshot().unwrap();
    assert_eq!(session.whole_windows(), [5, 7, 8]);
}

#[test]
fn a_stall_that_begins_before_a_window_is_saved_during_it_and_only_once() {
    let mut session = Simulation::with_agents(1);
    session.record_last(on("cpus < 1 for 1s")).unwrap();
    session.schedule(Timing { count: Some(1), ..session.every(1000, None) }, 2000).unwrap();
    session.run_for(500);
    session.agents[0].executor.job.meets_condition = true;
    session.run_for(1200);
    assert_eq!(session.agents[0].executor.log.snapshots, [[Part::Probe, Part::Window(1)]]);
    session.run_for(10_000);
    assert_eq!(session.whole_windows(), [1, 2]);
}

#[test]
fn two_conditions_share_one_probe_and_fire_apart() {
    let mut session = Simulation::with_agents(1);
    session.record_last(on("cpus < 1")).unwrap();
    session.run_for(500);
    session.schedule(on("other > 1"), 100).unwrap();
    session.agents[0].executor.job.meets_other_condition = true;
    session.run_for(1000);
    assert_eq!((session.whole_windows(), session.agents[0].executor.log.snapshots.len()), (vec![1], 0));
    session.agents[0].executor.job.meets_condition = true;
    session.run_for(1000);
    assert_eq!(
        session.agents[0].executor.log.snapshots,
        [[Part::Probe, Part::Probe, Part::Window(1), Part::Probe]]
    );
}

#[test]
fn a_condition_that_cannot_be_measured_calls_off_only_its_own_schedule() {
    let mut session = Simulation::with_agents(1);
    session.record_last(Timing::default()).unwrap();
    session.run_for(500);
    session.schedule(on("missing > 1"), 100).unwrap();
    session.run_for(500);
    session.snapshot().unwrap();
    assert_eq!(schedules(&session), [false, true]);
    assert_eq!(session.agents[0].executor.log.snapshots, [[Part::Probe, Part::Probe]]);
}

#[test]
fn a_recorder_that_is_started_during_a_timed_window_begins_after_it() {
    let mut session = Simulation::with_agents(1);
    session.board.start(&timed(500)).unwrap();
    session.run_for(100);
    session.record_last(session.every(200, None)).unwrap();
    session.run_for(300);
    assert!(session.snapshot().unwrap_err().to_string().contains("begins when window 1 closes"));
    session.run_for(150);
    assert_eq!(session.agents[0].executor.log.snapshots, [[Part::Probe]]);
    assert_eq!(session.whole_windows(), [1, 2]);
}

#[test]
fn a_rank_below_a_recording_launcher_tests_the_condition_during_windows_too() {
    let mut session = Simulation::with_agents(1);
    session.agents[0].executor.job.is_launcher = true;
    session.record_last(on("cpus < 1")).unwrap();
    session.add_agent(Some(0));
    session.agents[1].executor.membership.slot.rank = Some(Rank { number: 0, of: None });
    session.run_for(500);
    session.board.start(&timed(5000)).unwrap();
    session.run_for(500);
    let rank = &mut session.agents[1].executor;
    assert_eq!((rank.held.window, rank.held.probe), (None, Some(Probe::ConditionOnly)));
    rank.job.meets_condition = true;
    session.run_for(500);
    assert_eq!(session.agents[0].executor.log.snapshots, [[Part::Probe, Part::Window(1)]]);
}

#[test]
fn a_snapshot_does_not_hide_that_an_agent_has_failed_in_the_open_window() {
    let mut session = Simulation::with_agents(2);
    session.record_last(Timing::default()).unwrap();
    session.schedule(session.every(1000, Some(1)), 500).unwrap();
    session.run_for(1900);
    session.agents[1].executor.job.cannot_be_measured = true;
    session.run_for(200);
    session.agents[1].executor.job.cannot_be_measured = false;
    session.snapshot().unwrap();
    session.world().is_disk_full = true;
    session.snapshot().unwrap();
    session.world().is_disk_full = false;
    let slot = &session.agents[1].executor.membership.slot;
    assert_eq!([2, 3, 4].map(|number| slot.failure_in(WindowNumber(number)).is_some()), [true, false, true]);
    session.run_for(600);
    assert_eq!(session.windows()[..3], [1, 2, 3]);
}

#[test]
fn an_armed_window_that_is_called_off_does_not_take_a_later_snapshot_with_it() {
    let mut session = Simulation::with_agents(1);
    session.record_last(Timing::default()).unwrap();
    session.run_for(100);
    let begins = Some(Begins::Armed { until_ns: Some(session.in_ms(300)) });
    session.board.start(&StartRequest { begins, ..timed(100) }).unwrap();
    session.snapshot().unwrap();
    assert_eq!(session.board.wanted().unwrap().last_begun_window(), Some(WindowNumber(2)));
    session.run_for(500);
    assert_eq!(
        (session.windows(), session.board.wanted().unwrap().last_window),
        (vec![2], Some(WindowNumber(2)))
    );
}

#[test]
fn what_cannot_run_beside_a_recorder_is_declined_and_changes_nothing() {
    let mut session = Simulation::with_agents(1);
    session.record_last(Timing { trigger: at_entry(5), keep: Some(4000), ..Timing::default() }).unwrap();
    session.run_for(10);
    let before = session.board.wanted().unwrap();
    let with = |changes| StartRequest { changes, ..timed(100) };
    let repeated = |timing| StartRequest { timing: Some(timing), ..timed(100) };
    for (request, why) in [
        (StartRequest::default(), "give the window a length"),
        (StartRequest { begins: Some(Begins::Armed { until_ns: None }), ..timed(100) }, "is running"),
        (with(SpecChanges { hertz: Some(0), ..SpecChanges::default() }), "-F 0"),
        (with(SpecChanges { period: Some(5000), ..SpecChanges::default() }), "-F or -c"),
        (repeated(Timing { trigger: at_entry(1), ..Timing::default() }), "only one region"),
        (repeated(session.every(1000, Some(97))), "lower --keep"),
    ] {
        let error = session.board.start(&request).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
    assert_eq!(session.board.wanted().unwrap(), before);
    assert!(
        session
            .board
            .start(&with(SpecChanges { hertz: Some(99), ..SpecChanges::default() }))
            .unwrap()
            .changed
    );
}

#[test]
fn an_agent_of_an_older_release_is_given_one_of_the_two_at_a_time() {
    for revision in [None, Some(1)] {
        let mut session = Simulation::with_agents(2);
        session.agents[1].executor.membership.slot.revision = revision;
        session.schedule(session.every(1000, None), 100).unwrap();
        session.run_for(10);
        assert!(session.record_last(Timing::default()).unwrap_err().to_string().contains("older perftap"));
        session.assert_recovers();
        session.record_last(Timing::default()).unwrap();
        assert!(
            session.schedule(session.every(1000, None), 100).is_err()
                && session.board.start(&timed(1)).is_err()
        );
        assert_eq!(schedules(&session), [false, true]);
    }
}
