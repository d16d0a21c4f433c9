//! Each test tells one thing that a user does, and checks what comes of it.

use perftap_common::control::Activity::{Armed, Idle, Measuring, Waiting};
use perftap_common::control::{Begins, START, STOP, StartRequest, Timing};
use perftap_common::recording::WindowNumber;

use super::agent::Probe;
use super::simulation::{Simulation, at_entry, when};
use super::world::MS;
use crate::session::state_machine::ForwardedCommands;

fn start(session: &mut Simulation, request: StartRequest) -> u64 {
    let order_id = session.board.start(&request).unwrap().wanted.order.unwrap().id;
    session.run_for(1);
    order_id
}

fn arm(session: &mut Simulation, until_ns: Option<u64>) -> u64 {
    start(session, StartRequest { begins: Some(Begins::Armed { until_ns }), ..StartRequest::default() })
}

fn stop(session: &mut Simulation) {
    session.board.stop(None).unwrap();
    session.run_for(1);
}

#[test]
fn a_window_is_opened_flushed_and_closed_on_every_agent() {
    let mut session = Simulation::with_agents(2);
    start(&mut session, StartRequest::default());
    assert_eq!(session.activities(), [Measuring, Measuring]);
    session.run_for(1100);
    stop(&mut session);
    assert_eq!((session.activities(), session.whole_windows()), (vec![Idle, Idle], vec![1]));
    assert_eq!(session.agents[1].executor.log.flushes, 5);
}

#[test]
fn an_idle_agent_only_reads_the_header() {
    let mut session = Simulation::with_agents(1);
    start(&mut session, StartRequest::default());
    stop(&mut session);
    let calls = session.agents[0].executor.log.calls;
    session.run_for(60_000);
    assert_eq!(session.agents[0].executor.log.calls, calls);
}

#[test]
fn a_timed_window_ends_on_time_while_the_lock_is_stuck() {
    let mut session = Simulation::with_agents(1);
    start(&mut session, StartRequest { duration_ns: Some(130 * MS), ..StartRequest::default() });
    session.world().is_lock_stuck = true;
    session.run_for(500);
    let length_ns =
        session.world().windows[&WindowNumber(1)].iter().map(|file| file.end_ns - file.start_ns).sum::<u64>();
    assert_eq!((length_ns / MS, session.whole_windows()), (130, vec![1]));

    session.world().is_lock_stuck = false;
    session.run_for(200);
    assert_eq!((session.board.wanted().unwrap().order, session.activities()), (None, vec![Idle]));
}

#[test]
fn an_armed_agent_arms_again_for_new_threads_and_starts_without_arming() {
    let mut session = Simulation::with_agents(1);
    arm(&mut session, None);
    session.agents[0].executor.job.has_new_threads = true;
    session.run_for(1000);
    assert_eq!((session.activities(), session.agents[0].executor.log.armings), (vec![Armed], 2));
    start(&mut session, StartRequest::default());
    assert_eq!((session.activities(), session.agents[0].executor.log.armings), (vec![Measuring], 2));
}

#[test]
fn agents_begin_at_the_agreed_instant_and_answer_only_then() {
    let mut session = Simulation::with_agents(2);
    let order_id = arm(&mut session, None);
    let at_ns = session.in_ms(250);
    let sequence = session.board.release(order_id, Begins::At(at_ns)).unwrap().wanted.sequence;
    session.run_for(200);
    assert!(!session.have_all_answered(sequence));
    session.run_for(100);
    assert!(session.have_all_answered(sequence));
    let starts: Vec<u64> =
        session.world().windows[&WindowNumber(1)].iter().map(|file| file.start_ns).collect();
    assert_eq!(starts, [at_ns, at_ns]);
}

#[test]
fn an_order_whose_controller_has_gone_gives_its_number_back() {
    let mut session = Simulation::with_agents(2);
    let until_ns = session.in_ms(300);
    arm(&mut session, Some(until_ns));
    session.run_for(310);
    assert_eq!(session.activities(), [Idle, Idle]);
    start(&mut session, StartRequest::default());
    assert_eq!(session.windows(), [1]);
}

#[test]
fn a_window_that_is_stopped_just_before_its_instant_leaves_a_gap() {
    let mut session = Simulation::with_agents(1);
    let begins = Some(Begins::At(session.in_ms(100)));
    start(&mut session, StartRequest { begins, ..StartRequest::default() });
    session.run_for(90);
    assert!(session.agents[0].executor.held.window.is_some());
    stop(&mut session);
    session.run_for(20);
    start(&mut session, StartRequest::default());
    assert_eq!(session.windows(), [2]);
}

#[test]
fn one_agent_that_fails_undoes_the_start_unless_it_is_partial() {
    let mut session = Simulation::with_agents(2);
    session.agents[1].executor.job.cannot_be_measured = true;
    let order_id = start(&mut session, StartRequest::default());
    assert_eq!(session.board.wanted().unwrap().why_abandoned(order_id), Some("the CPUs are taken"));
    assert_eq!((session.activities(), session.windows()), (vec![Idle, Idle], vec![]));

    start(&mut session, StartRequest { is_partial: true, ..StartRequest::default() });
    assert_eq!((session.activities(), session.windows()), (vec![Measuring, Idle], vec![2]));
}

#[test]
fn a_child_that_joins_an_open_window_is_covered_until_its_parent_ends() {
    let mut session = Simulation::with_agents(1);
    start(&mut session, StartRequest::default());
    session.add_agent(Some(0));
    session.run_for(1);
    let child = &session.agents[1].executor;
    assert!(child.membership.slot.is_covered && child.held.window.is_none());

    session.end_job(0);
    session.run_for(6);
    let child = &session.agents[0].executor;
    assert!(!child.membership.slot.is_covered && child.held.window.is_some());
}

#[test]
fn a_window_goes_on_across_an_exec() {
    let mut session = Simulation::with_agents(1);
    start(&mut session, StartRequest::default());
    session.exec(0);
    session.run_for(1);
    stop(&mut session);
    assert_eq!(session.world().windows[&WindowNumber(1)].len(), 2);
    assert_eq!(session.whole_windows(), [1]);
}

#[test]
fn a_window_that_runs_out_of_memory_is_not_opened_again() {
    let mut session = Simulation::with_agents(1);
    start(&mut session, StartRequest::default());
    session.agents[0].is_out_of_memory = true;
    session.run_for(200);
    assert!(session.board.members().unwrap()[0].slot.failure_in(WindowNumber(1)).is_some());
    session.schedule(session.every(10_000, None), 10).unwrap();
    session.run_for(200);
    assert_eq!((session.activities(), session.agents[0].executor.held.window), (vec![Waiting], None));
}

#[test]
fn bare_commands_are_obeyed_and_forwarded_once() {
    let mut session = Simulation::with_agents(1);
    for word in [START, STOP] {
        session.world().word = word;
        session.run_for(300);
    }
    let only_start = ForwardedCommands { stop: false, start: true, exit: false };
    let only_stop = ForwardedCommands { stop: true, start: false, exit: false };
    assert_eq!(session.agents[0].executor.log.forwarded, [only_start, only_stop]);
    assert_eq!(session.whole_windows(), [1]);
}

#[test]
fn exit_closes_the_window_and_the_last_agent_removes_the_board() {
    let mut session = Simulation::with_agents(2);
    start(&mut session, StartRequest::default());
    session.board.exit().unwrap();
    session.run_for(1);
    assert!(session.agents.is_empty() && session.board.is_unlinked());
    assert_eq!(session.whole_windows(), [1]);
}

#[test]
fn a_schedule_fires_once_for_all_agents_and_keeps_the_latest_windows() {
    let mut session = Simulation::with_agents(3);
    session.schedule(Timing { count: Some(5), ..session.every(1000, Some(2)) }, 100).unwrap();
    session.run_for(10_000);
    assert_eq!((session.windows(), session.whole_windows()), (vec![4, 5], vec![4, 5]));
    assert_eq!(session.activities(), [Idle, Idle, Idle]);
}

#[test]
fn firings_that_fail_remove_nothing() {
    let mut session = Simulation::with_agents(2);
    session.schedule(session.every(1000, Some(2)), 100).unwrap();
    session.run_for(2500);
    session.world().is_disk_full = true;
    session.run_for(3000);
    assert_eq!(session.windows(), [1, 2]);
    session.world().is_disk_full = false;
    session.run_for(1000);
    assert_eq!(session.windows(), [2, 6]);
}

#[test]
fn a_failed_window_among_the_first_does_not_count_as_kept() {
    for keep in [2, 6] {
        let mut session = Simulation::with_agents(1);
        session.schedule(session.every(1000, Some(keep)), 500).unwrap();
        session.run_for(2100);
        session.agents[0].is_out_of_memory = true;
        session.run_for(u64::from(keep - 1) * 1000 + 500);
        assert_eq!(session.windows(), Vec::from_iter(1..=keep + 1));
        session.run_for(3000);
        assert_eq!(session.windows(), Vec::from_iter(5..=keep + 4));
    }
}

#[test]
fn a_window_by_hand_that_gets_a_refused_firings_number_replaces_none() {
    let mut session = Simulation::with_agents(1);
    session.schedule(Timing { trigger: at_entry(1), keep: Some(1), ..Timing::default() }, 100).unwrap();
    for fails in [false, true] {
        session.run_for(500);
        session.agents[0].executor.job.cannot_be_measured = fails;
        session.agents[0].executor.enter_region();
        session.iterate(0);
    }
    session.agents[0].executor.job.cannot_be_measured = false;
    start(&mut session, StartRequest::default());
    stop(&mut session);
    assert_eq!(session.whole_windows(), [1, 2]);
}

#[test]
fn keep_waits_for_an_agent_that_is_stopped() {
    let mut session = Simulation::with_agents(2);
    session.schedule(Timing { count: Some(2), ..session.every(1000, Some(1)) }, 100).unwrap();
    session.run_for(2050);
    session.agents[1].is_stopped = true;
    session.run_for(5000);
    assert_eq!((session.windows(), session.activities()), (vec![1, 2], vec![Idle, Measuring]));
    session.agents[1].is_stopped = false;
    session.run_for(200);
    assert_eq!(session.windows(), [2]);
}

#[test]
fn a_condition_must_last_and_one_stall_gives_one_window() {
    let mut session = Simulation::with_agents(1);
    session.schedule(Timing { trigger: when("cpus < 1 for 1s"), ..Timing::default() }, 100).unwrap();
    for (holds, ms, windows) in
        [(true, 700, 0), (false, 300, 0), (true, 700, 0), (true, 5000, 1), (false, 300, 1), (true, 1500, 2)]
    {
        session.agents[0].executor.job.meets_condition = holds;
        session.run_for(ms);
        assert_eq!(session.windows().len(), windows);
    }
}

#[test]
fn an_idle_launcher_fires_no_condition() {
    let mut session = Simulation::with_agents(1);
    let job = &mut session.agents[0].executor.job;
    (job.is_launcher, job.meets_condition) = (true, true);
    session.schedule(Timing { trigger: when("cpus < 1"), ..Timing::default() }, 100).unwrap();
    session.run_for(5000);
    assert_eq!((session.activities(), session.windows()), (vec![Waiting], vec![]));
}

#[test]
fn a_region_trigger_opens_the_window_in_the_iteration_that_releases_the_thread() {
    let mut session = Simulation::with_agents(1);
    session.schedule(Timing { trigger: at_entry(3), ..Timing::default() }, 100).unwrap();
    for is_open in [false, false, true] {
        session.run_for(1);
        session.agents[0].executor.enter_region();
        session.iterate(0);
        assert_eq!(session.agents[0].executor.held.window.is_some(), is_open);
    }
    session.run_for(200);
    assert_eq!(session.agents[0].executor.held.region_entries_left, Some(3));
}

#[test]
fn a_flight_recorder_saves_a_snapshot_that_a_stop_follows_at_once() {
    let mut session = Simulation::with_agents(2);
    session.schedule(Timing { last_ns: Some(1000 * MS), ..Timing::default() }, 0).unwrap();
    session.run_for(500);
    assert_eq!(session.agents[1].executor.held.probe, Some(Probe::FlightRecorder));
    session.board.snapshot(None, None).unwrap();
    stop(&mut session);
    assert_eq!((session.whole_windows(), session.agents[1].executor.held.probe), (vec![1], None));
}
