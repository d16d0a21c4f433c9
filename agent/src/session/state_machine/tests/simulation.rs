//! Runs a session's agents in simulated time, beside a controller that gives commands and never waits.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;

use perftap_common::condition::Condition;
use perftap_common::control::{Activity, Board, Result, StartRequest, Timing, Trigger};
use perftap_common::formula::Formula;
use perftap_common::process::Pid;
use perftap_common::settings::{Settings, Variables};

use super::agent::{Held, SimulatedAgent};
use super::world::{MS, SimulatedMedium, World};
use crate::session::state_machine::{Departure, Event};

const CONTROLLER: Pid = Pid(1);

pub struct Simulation {
    world: Rc<RefCell<World>>,
    settings: Settings,
    /// The controller's view of the board.
    pub board: Board<SimulatedMedium>,
    /// The agents that have not left, oldest first.
    pub agents: Vec<SimulatedAgent>,
    last_pid: Pid,
}

impl Simulation {
    /// Begins a session whose agents have all answered its first state.
    pub fn with_agents(count: usize) -> Self {
        let world = Rc::new(RefCell::new(World::default()));
        world.borrow_mut().now_ns = 1000 * MS;
        let mut settings = Settings::new("demo".parse().unwrap(), &Variables::default()).unwrap();
        // A short state is quicker to decode.
        settings.defaults.counters.clear();
        let board = Board::new(SimulatedMedium { world: Rc::clone(&world), pid: CONTROLLER });
        let mut simulation = Self { world, settings, board, agents: Vec::new(), last_pid: CONTROLLER };
        for _ in 0..count {
            simulation.add_agent(None);
        }
        simulation.run_for(1);
        simulation
    }

    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub fn in_ms(&self, ms: u64) -> u64 {
        self.world().now_ns + ms * MS
    }

    /// Starts a process with an agent, as a child of the agent `parent`. It gets none if it cannot join.
    pub fn add_agent(&mut self, parent: Option<usize>) {
        self.last_pid.0 += 1;
        let parent = parent.map(|index| self.agents[index].pid());
        self.agents.extend(SimulatedAgent::join(&self.world, &self.settings, self.last_pid, parent));
    }

    pub fn kill(&mut self, index: usize) {
        let pid = self.agents.remove(index).pid();
        self.world().end_process(pid);
    }

    pub fn end_job(&mut self, index: usize) {
        let agent = self.agents.remove(index);
        let pid = agent.pid();
        agent.leave(Departure::JobEnded);
        self.world().end_process(pid);
    }

    /// Has a process call `exec`, after which a new agent takes its slot.
    pub fn exec(&mut self, index: usize) {
        let mut old = self.agents.remove(index);
        old.send(Event::ExecAnnounced).unwrap();
        old.executor.membership.announce_absence().unwrap();
        old.executor.membership.board.release_claim();
        match SimulatedAgent::join(&self.world, &self.settings, old.pid(), old.executor.parent) {
            Ok(new) => self.agents.insert(index, new),
            Err(_) => self.world().end_process(old.pid()),
        }
    }

    /// Runs one iteration of an agent, which leaves if it finds the exit command.
    pub fn iterate(&mut self, index: usize) {
        self.agents[index].iterate();
        if self.agents[index].executor.membership.wanted.exit {
            self.agents.remove(index).leave(Departure::ExitCommand);
        }
    }

    /// Lets time pass. Each agent runs whenever it is woken or its sleep ends.
    pub fn run_for(&mut self, ms: u64) {
        let end_ns = self.in_ms(ms);
        loop {
            let runs = self
                .agents
                .iter()
                .enumerate()
                .filter_map(|(index, agent)| Some((agent.next_run_ns()?, index)));
            let next = runs.min().filter(|(run_ns, _)| *run_ns <= end_ns);
            let now_ns = self.world().now_ns.max(next.map_or(end_ns, |(run_ns, _)| run_ns));
            self.world().now_ns = now_ns;
            let Some((_, index)) = next else { return };
            self.iterate(index);
        }
    }

    /// Sets a schedule whose windows last `duration_ms`.
    pub fn schedule(&self, timing: Timing, duration_ms: u64) -> Result<()> {
        let request = StartRequest {
            timing: Some(timing),
            duration_ns: Some(duration_ms * MS),
            ..StartRequest::default()
        };
        self.board.start(&request).map(drop)
    }

    /// Starts a flight recorder that fires as `timing` says.
    pub fn record_last(&self, timing: Timing) -> Result<()> {
        let timing = Some(Timing { last_ns: Some(30_000 * MS), ..timing });
        self.board.start(&StartRequest { timing, ..StartRequest::default() }).map(drop)
    }

    /// Returns the timing of `--every` and `--keep`.
    pub fn every(&self, ms: u64, keep: Option<u32>) -> Timing {
        Timing { due_ns: Some(self.in_ms(ms)), every_ns: Some(ms * MS), keep, ..Timing::default() }
    }

    /// Gives the snapshot command, and applies `--keep` as a client does if all agents answer at once.
    pub fn snapshot(&mut self) -> Result<()> {
        let issued = self.board.snapshot(None, None)?;
        if let (Some(retention), Some(schedule)) = (&issued.retention, issued.wanted.flight_recorder()) {
            self.world().assign_to_schedule(retention.window, schedule);
        }
        self.run_for(1);
        if let Some(retention) = issued.retention.filter(|_| self.have_all_answered(issued.wanted.sequence)) {
            let has_failed =
                self.board.members()?.iter().any(|member| member.slot.failure_in(retention.window).is_some());
            self.board.apply_retention(&retention, issued.wanted.session.output(), has_failed);
        }
        Ok(())
    }

    pub fn have_all_answered(&self, sequence: u32) -> bool {
        let members = self.board.members().unwrap();
        members.iter().all(|member| !member.is_live() || member.slot.has_carried_out(sequence))
    }

    /// Returns what the live agents say in their slots.
    pub fn activities(&self) -> Vec<Activity> {
        let members = self.board.members().unwrap();
        members.iter().filter(|member| member.is_live()).map(|member| member.slot.activity).collect()
    }

    /// Returns the numbers of the windows on disk.
    pub fn windows(&self) -> Vec<u32> {
        self.world().windows.keys().map(|window| window.0).collect()
    }

    pub fn whole_windows(&self) -> Vec<u32> {
        let world = self.world();
        world.windows.keys().filter(|window| world.is_whole(**window)).map(|window| window.0).collect()
    }

    /// Ends all faults and gives a stop. Whatever has happened before, every agent must then come to rest.
    pub fn assert_recovers(&mut self) {
        self.world().is_lock_stuck = false;
        self.world().is_disk_full = false;
        for agent in &mut self.agents {
            agent.is_stopped = false;
        }
        let Ok(issued) = self.board.stop(None) else { return assert!(self.agents.is_empty()) };
        self.run_for(1500);
        for agent in &self.agents {
            let slot = &agent.executor.membership.slot;
            assert!(slot.has_carried_out(issued.wanted.sequence), "the stop was not answered");
            assert_eq!((slot.activity, &agent.executor.held), (Activity::Idle, &Held::default()));
        }
    }
}

pub fn when(condition: &str) -> Option<Trigger> {
    Some(Trigger::Condition(Condition::parse(condition, &mut |name| Ok(Formula::Name(name.into()))).unwrap()))
}

pub fn at_entry(entries: u64) -> Option<Trigger> {
    Some(Trigger::Region { name: "step".into(), entries })
}
