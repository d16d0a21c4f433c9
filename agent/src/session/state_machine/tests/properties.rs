//! Runs seeded random sequences of commands, waits and faults. The simulation asserts these invariants:
//!
//! - Every command is answered, and only once, by an agent that is then in the wanted state.
//! - No window is lost without a failure in the slot, and no agent opens one twice.
//! - No two windows have the same number.
//! - `--keep` judges a window only after all agents have closed it. It removes no window that was taken
//!   by hand, and no other unless enough newer whole ones exist.
//! - A flight recorder measures whenever no window does, retains each window that opens beside it, and saves every
//!   snapshot that it sees. A condition is tested only on new counts of its own counters.
//! - An agent never has two measurements open, never spins, and holds nothing after a stop.

use perftap_common::control::{Begins, EXIT, START, STOP, ScheduleKind, StartRequest, Timing};
use perftap_common::rank::Rank;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::simulation::{Simulation, at_entry, when};
use super::world::MS;
use crate::testing::properties::seeded;

/// An agent answers within this time, even if it waits for an instant and then for `--keep`.
const ANSWER_TIMEOUT_MS: u64 = 1500;

const MAX_AGENTS: usize = 4;

#[derive(Clone, Debug)]
enum Operation {
    Command(Command),
    Wait { ms: u64 },
    OnAgent(Index, AgentOperation),
    Join { parent: Option<Index> },
    SetDiskFull(bool),
    SetLockStuck(bool),
}

#[derive(Clone, Debug)]
enum Command {
    Start { duration_ms: Option<u64>, is_partial: bool },
    Arm { timeout_ms: Option<u64> },
    Release { in_ms: u64 },
    Schedule { cause: Cause, count: Option<u32>, keep: Option<u32>, is_flight_recorder: bool },
    Snapshot,
    Stop,
    Bare(u32),
}

#[derive(Clone, Copy, Debug)]
enum Cause {
    Every { ms: u64 },
    Condition,
    OtherCondition,
    Region,
}

#[derive(Clone, Copy, Debug)]
enum AgentOperation {
    Iterate,
    SetStopped(bool),
    SetUnmeasurable(bool),
    SetCondition(bool),
    SetOtherCondition(bool),
    BecomeRank,
    EnterRegion,
    CreateThread,
    RunOutOfMemory,
    Exec,
    EndJob,
    Kill,
}

fn any_cause() -> impl Strategy<Value = Cause> {
    prop_oneof![
        2 => (120..400_u64).prop_map(|ms| Cause::Every { ms }),
        1 => select(vec![Cause::Condition, Cause::OtherCondition, Cause::Region]),
    ]
}

fn any_command() -> impl Strategy<Value = Command> {
    prop_oneof![
        4 => (option::of(1..400_u64), any::<bool>())
            .prop_map(|(duration_ms, is_partial)| Command::Start { duration_ms, is_partial }),
        3 => option::of(1..400_u64).prop_map(|timeout_ms| Command::Arm { timeout_ms }),
        3 => (0..100_u64).prop_map(|in_ms| Command::Release { in_ms }),
        8 => (any_cause(), option::of(1..6_u32), option::of(1..4_u32), prop::bool::weighted(0.3)).prop_map(
            |(cause, count, keep, is_flight_recorder)| Command::Schedule { cause, count, keep, is_flight_recorder }
        ),
        2 => Just(Command::Snapshot),
        4 => Just(Command::Stop),
        2 => select(vec![START, START, START, STOP, STOP, STOP, 7, EXIT]).prop_map(Command::Bare),
    ]
}

/// Faults are switched off more often than on, so that most sequences also get some whole windows.
fn any_fault() -> impl Strategy<Value = Operation> {
    let on_agent = prop_oneof![
        3 => prop::bool::weighted(0.4).prop_map(AgentOperation::SetStopped),
        2 => prop::bool::weighted(0.3).prop_map(AgentOperation::SetUnmeasurable),
        3 => select(vec![AgentOperation::RunOutOfMemory, AgentOperation::Exec]),
        1 => select(vec![AgentOperation::EndJob, AgentOperation::Kill]),
    ];
    prop_oneof![
        6 => (any::<Index>(), on_agent).prop_map(|(agent, operation)| Operation::OnAgent(agent, operation)),
        2 => option::of(any::<Index>()).prop_map(|parent| Operation::Join { parent }),
        2 => prop::bool::weighted(0.3).prop_map(Operation::SetDiskFull),
        1 => prop::bool::weighted(0.2).prop_map(Operation::SetLockStuck),
    ]
}

fn any_wait() -> impl Strategy<Value = Operation> {
    prop_oneof![4 => 0..30_u64, 6 => 30..400_u64, 1 => Just(ANSWER_TIMEOUT_MS)]
        .prop_map(|ms| Operation::Wait { ms })
}

fn any_activity() -> impl Strategy<Value = Operation> {
    let activity = prop_oneof![
        any::<bool>().prop_map(AgentOperation::SetCondition),
        any::<bool>().prop_map(AgentOperation::SetOtherCondition),
        select(vec![
            AgentOperation::Iterate,
            AgentOperation::EnterRegion,
            AgentOperation::CreateThread,
            AgentOperation::BecomeRank
        ]),
    ];
    (any::<Index>(), activity).prop_map(|(agent, operation)| Operation::OnAgent(agent, operation))
}

fn any_operation() -> impl Strategy<Value = Operation> {
    prop_oneof![
        3 => any_command().prop_map(Operation::Command),
        4 => any_wait(),
        2 => any_activity(),
        2 => any_fault(),
    ]
}

/// A command may be declined, or find the lock stuck. Neither may harm the session.
fn give(session: &mut Simulation, command: Command) {
    let _ = match command {
        Command::Start { duration_ms, is_partial } => {
            let duration_ns = duration_ms.map(|ms| ms * MS);
            session
                .board
                .start(&StartRequest { duration_ns, is_partial, ..StartRequest::default() })
                .map(drop)
        }
        Command::Arm { timeout_ms } => {
            let begins = Some(Begins::Armed { until_ns: timeout_ms.map(|ms| session.in_ms(ms)) });
            session.board.start(&StartRequest { begins, ..StartRequest::default() }).map(drop)
        }
        Command::Release { in_ms } => {
            let order_id = session.board.wanted().unwrap().order.map_or(0, |order| order.id);
            session.board.release(order_id, Begins::At(session.in_ms(in_ms))).map(drop)
        }
        Command::Schedule { cause, count, keep, is_flight_recorder } => {
            // A window is flushed, and a flight recorder's condition tested in it, only if it lasts long enough.
            let window_ms = match cause {
                Cause::Every { ms } => ms - 40,
                _ => 80,
            };
            let timing = match cause {
                Cause::Every { ms } => session.every(ms, None),
                Cause::Condition => Timing { trigger: when("cpus < 1"), ..Timing::default() },
                Cause::OtherCondition => Timing { trigger: when("other > 1"), ..Timing::default() },
                Cause::Region => Timing { trigger: at_entry(1), ..Timing::default() },
            };
            let timing = Timing { count, keep, ..timing };
            if is_flight_recorder { session.record_last(timing) } else { session.schedule(timing, window_ms) }
        }
        Command::Snapshot => session.snapshot(),
        Command::Stop => session.board.stop(None).map(drop),
        Command::Bare(value) => {
            session.world().word = value;
            Ok(())
        }
    };
}

fn wait(session: &mut Simulation, ms: u64) {
    let sequence = session.board.header().unwrap().sequence;
    let is_healthy = !session.world().is_lock_stuck && session.agents.iter().all(|agent| !agent.is_stopped);
    session.run_for(ms);
    assert!(
        ms < ANSWER_TIMEOUT_MS || !is_healthy || session.have_all_answered(sequence),
        "a command was not answered"
    );
}

fn operate_on_agent(session: &mut Simulation, index: usize, operation: AgentOperation) {
    let agent = &mut session.agents[index];
    match operation {
        AgentOperation::SetStopped(is_stopped) => agent.is_stopped = is_stopped,
        AgentOperation::Kill => session.kill(index),
        _ if agent.is_stopped => {}
        AgentOperation::SetUnmeasurable(fails) => agent.executor.job.cannot_be_measured = fails,
        AgentOperation::SetCondition(holds) => agent.executor.job.meets_condition = holds,
        AgentOperation::SetOtherCondition(holds) => agent.executor.job.meets_other_condition = holds,
        AgentOperation::BecomeRank => {
            agent.executor.membership.slot.rank = Some(Rank { number: 0, of: None })
        }
        AgentOperation::EnterRegion => agent.executor.enter_region(),
        AgentOperation::CreateThread => agent.executor.job.has_new_threads = true,
        AgentOperation::RunOutOfMemory => agent.is_out_of_memory = true,
        AgentOperation::Iterate => session.iterate(index),
        AgentOperation::Exec => session.exec(index),
        AgentOperation::EndJob => session.end_job(index),
    }
}

fn run(mut session: Simulation, operations: Vec<Operation>) {
    for operation in operations {
        let agents = session.agents.len();
        match operation {
            _ if agents == 0 => break,
            Operation::Command(command) => give(&mut session, command),
            Operation::Wait { ms } => wait(&mut session, ms),
            Operation::OnAgent(agent, operation) => {
                operate_on_agent(&mut session, agent.index(agents), operation)
            }
            Operation::Join { .. } if agents == MAX_AGENTS => {}
            Operation::Join { parent } => session.add_agent(parent.map(|parent| parent.index(agents))),
            Operation::SetDiskFull(is_full) => session.world().is_disk_full = is_full,
            Operation::SetLockStuck(is_stuck) => session.world().is_lock_stuck = is_stuck,
        }
    }
    session.assert_recovers();
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_sequence_of_commands_and_faults_breaks_an_invariant(
        agents in 1..=3_usize,
        operations in vec(any_operation(), 0..50),
    ) {
        run(Simulation::with_agents(agents), operations);
    }

    #[test]
    fn no_sequence_of_faults_makes_keep_remove_a_window_that_it_needs(
        agents in 1..=3_usize,
        keep in 1..=6_u32,
        is_flight_recorder: bool,
        operations in vec(prop_oneof![any_wait(), any_fault()], 0..24),
    ) {
        let session = Simulation::with_agents(agents);
        let timing = Timing { last_ns: is_flight_recorder.then_some(MS), ..session.every(200, Some(keep)) };
        session.schedule(timing, 120).unwrap();
        run(session, operations);
    }

    #[test]
    fn no_sequence_of_snapshots_and_faults_loses_a_window_of_a_schedule_beside_a_recorder(
        agents in 1..=3_usize,
        keep in (1..=3_u32, 1..=3_u32),
        recorder_cause in any_cause(),
        is_recorder_first: bool,
        operations in vec(
            prop_oneof![3 => any_wait(), 2 => any_fault(), 2 => any_activity(), 1 => Just(Operation::Command(Command::Snapshot))],
            0..40,
        ),
    ) {
        let mut session = Simulation::with_agents(agents);
        for is_flight_recorder in [is_recorder_first, !is_recorder_first] {
            let (cause, keep) =
                if is_flight_recorder { (recorder_cause, keep.0) } else { (Cause::Every { ms: 300 }, keep.1) };
            give(&mut session, Command::Schedule { cause, count: None, keep: Some(keep), is_flight_recorder });
        }
        let wanted = session.board.wanted().unwrap();
        assert!(ScheduleKind::ALL.iter().all(|kind| wanted.schedule(*kind).is_some()));
        run(session, operations);
    }
}
