//! Model-checks the control protocol. loom runs the real `Board` under every interleaving of its steps
//! that has up to two preemptions.

mod world;

use std::time::Duration;

use loom::sync::Arc;
use loom::thread::JoinHandle;
use perftap_common::control::*;
use perftap_common::process::{Pid, ProcessId};
use perftap_common::settings::{Settings, Variables};
use world::{Process, World, mortal, process};

/// No operation on the board makes this many changes, so a process with this lifetime finishes it.
const MAX_LIFETIME: usize = 14;

fn check(scenario: impl Fn(&Arc<World>) + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    (model.preemption_bound, model.max_branches) = (Some(2), 100_000);
    let scenario = std::sync::Arc::new(scenario);
    model.check(move || {
        let scenario = std::sync::Arc::clone(&scenario);
        spawn(move || scenario(&Arc::default())).join().unwrap();
    });
}

/// Spawns a thread with a larger stack, because loom's default is too small for unoptimized code.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 15).spawn(body).unwrap()
}

fn join(board: &Board<Process>, pid: u32) -> Result<(usize, Slot)> {
    let settings = Settings::new("demo".parse().unwrap(), &Variables::default()).unwrap();
    let mut slot = Slot::new(ProcessId { pid: Pid(pid), started: 0 }, false);
    let index =
        board.join(&InitialContents { wanted: WantedState::new(&settings), slots: vec![] }, &mut slot)?;
    Ok((index.unwrap(), slot))
}

fn agent(world: &Arc<World>, pid: u32) -> Board<Process> {
    let board = process(world, pid);
    join(&board, pid).unwrap();
    board
}

/// Reads the board as an agent does in each iteration of its loop.
fn poll(board: &Board<Process>) -> WantedState {
    board.import_bare_command(&board.header().unwrap()).unwrap();
    board.wanted().unwrap()
}

fn labelled(label: &str) -> StartRequest {
    StartRequest { label: Some(label.into()), ..StartRequest::default() }
}

/// Returns the label of the open window. A window that a bare command has opened has an empty one.
fn label(wanted: &WantedState) -> Option<&str> {
    wanted.order.as_ref().map(|order| order.label.as_deref().unwrap_or_default())
}

#[test]
fn two_controllers_open_one_window() {
    check(|world| {
        let _agent = agent(world, 1);
        let (first, second) = (process(world, 2), process(world, 3));
        let other = spawn(move || second.start(&labelled("second")).unwrap());
        let (first, second) = (first.start(&labelled("first")).unwrap(), other.join().unwrap());
        assert!(first.changed != second.changed && first.wanted.order == second.wanted.order);
        assert_eq!(world.state().windows_reserved, 1);
    });
}

#[test]
fn two_agents_import_a_bare_start_once() {
    check(|world| {
        let (first, second) = (agent(world, 1), agent(world, 2));
        world.state().word = START;
        let other = spawn(move || poll(&second));
        let (first, second) = (poll(&first), other.join().unwrap());
        assert!(first.order.is_some() && first.order == second.order);
        assert_eq!(world.state().windows_reserved, 1);
    });
}

#[test]
fn perftaps_own_stores_are_never_taken_for_bare_commands() {
    check(|world| {
        let (agent, controller) = (agent(world, 1), process(world, 2));
        let polling = spawn(move || [poll(&agent), poll(&agent)]);
        assert!(controller.start(&labelled("ours")).unwrap().changed);
        assert!(controller.stop(None).unwrap().changed);
        assert!(polling.join().unwrap().iter().all(|seen| matches!(label(seen), None | Some("ours"))));
        assert_eq!(label(&poll(&controller)), None);
        assert_eq!(world.state().windows_reserved, 1);
    });
}

#[test]
fn no_wake_up_is_lost_in_either_direction() {
    check(|world| {
        let (agent, controller) = (process(world, 1), process(world, 2));
        let (index, mut slot) = join(&agent, 1).unwrap();
        let serving = spawn(move || {
            loop {
                let header = agent.header().unwrap();
                let wanted = agent.wanted().unwrap();
                slot.acknowledged = wanted.sequence;
                agent.answer(index, &slot).unwrap();
                if wanted.order.is_some() {
                    return agent;
                }
                agent.wait_for_command(&header, Duration::MAX);
            }
        });
        let sequence = controller.start(&StartRequest::default()).unwrap().wanted.sequence;
        loop {
            let header = controller.header().unwrap();
            if controller.members().unwrap()[0].slot.has_carried_out(sequence) {
                break;
            }
            controller.wait_for_answer(&header, Duration::MAX);
        }
        serving.join().unwrap();
    });
}

#[test]
fn a_controller_that_dies_has_given_its_whole_command_or_none() {
    for (lifetime, is_stop) in (0..MAX_LIFETIME).flat_map(|lifetime| [(lifetime, false), (lifetime, true)]) {
        check(move |world| {
            let (agent, controller) = (agent(world, 1), mortal(world, 2, lifetime));
            agent.start(&labelled("earlier")).unwrap();
            if !is_stop {
                agent.stop(None).unwrap();
            }
            let observer = Arc::clone(world);
            let commanding = spawn(move || {
                let issued =
                    if is_stop { controller.stop(None) } else { controller.start(&labelled("mine")) };
                assert!(lifetime < MAX_LIFETIME - 1 || !observer.has_died(2), "MAX_LIFETIME is too short");
                issued.is_ok()
            });
            poll(&agent);
            let was_given = commanding.join().unwrap();
            let (before, after) = if is_stop { (Some("earlier"), None) } else { (None, Some("mine")) };
            let wanted = poll(&agent);
            assert!(label(&wanted) == after || (label(&wanted) == before && !was_given), "{wanted:?}");
            assert_eq!(world.state().word, if wanted.order.is_some() { START } else { STOP });
            assert_eq!(poll(&agent), wanted);
        });
    }
}

#[test]
fn a_bare_command_outlives_an_agent_that_dies_importing_it() {
    for lifetime in 0..MAX_LIFETIME {
        check(move |world| {
            let (survivor, victim) = (agent(world, 1), mortal(world, 2, lifetime));
            world.state().word = START;
            let dying = spawn(move || drop(victim.import_bare_command(&victim.header().unwrap())));
            let seen = poll(&survivor);
            dying.join().unwrap();
            assert!(seen.order.is_some() && poll(&survivor).order == seen.order);
        });
    }
}

#[test]
fn the_last_agent_to_leave_never_removes_the_board_under_a_newcomer() {
    check(|world| {
        let (leaver, newcomer) = (agent(world, 1), process(world, 2));
        let leaving = spawn(move || leaver.leave(0).unwrap());
        let joined = join(&newcomer, 2);
        leaving.join().unwrap();
        assert!(matches!(joined, Ok(_) | Err(Error::Gone)));
        assert_eq!(world.state().is_unlinked, joined.is_err());
    });
}

#[test]
fn a_first_agent_that_dies_while_it_begins_the_session_is_not_in_the_way() {
    for lifetime in 0..MAX_LIFETIME {
        check(move |world| {
            let (victim, other) = (mortal(world, 1, lifetime), process(world, 2));
            let dying = spawn(move || drop(join(&victim, 1)));
            let (index, _) = join(&other, 2).unwrap();
            dying.join().unwrap();
            let me = other.members().unwrap().into_iter().find(|member| member.index == index).unwrap();
            assert!(me.slot.process.pid == Pid(2) && me.presence == Presence::Here);
            assert!(other.start(&StartRequest::default()).unwrap().changed);
        });
    }
}

#[test]
fn a_slot_is_live_all_through_an_exec() {
    check(|world| {
        let (agent, controller) = (process(world, 1), process(world, 2));
        let (index, mut slot) = join(&agent, 1).unwrap();
        let replacing = spawn(move || {
            agent.announce_absence(index, &mut slot).unwrap();
            agent.release_claim();
            assert_eq!(join(&agent, 1).unwrap().0, index);
            agent
        });
        assert!(controller.members().unwrap()[0].is_live());
        replacing.join().unwrap();
    });
}
