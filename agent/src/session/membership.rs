//! An agent's slot on its session's board, which it keeps even if the board is removed under it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use perftap_common::control::{
    Activity, Board, Error, InitialContents, Medium, Member, Result, ScheduleKind, Shm, Slot, WantedState,
    describe_agent,
};
use perftap_common::name::Segment;
use perftap_common::process::ProcessId;
use perftap_common::rank::{self, Rank};
use perftap_common::recording::WindowNumber;
use perftap_common::settings::Settings;

use super::state_machine::{BoardCall, Event};
use crate::runtime::diagnostics::note;
use crate::runtime::mailbox::MAILBOX;

/// An agent waits for this long while an earlier session of the same name finishes exiting.
const JOIN_TIMEOUT: Duration = Duration::from_secs(2);
const JOIN_RETRY_DELAY: Duration = Duration::from_millis(5);

/// A board on which this agent has claimed a slot.
pub struct Membership<M = Shm> {
    pub board: Board<M>,
    /// The agent's own copy of its slot. Others see a change after [`Membership::publish_slot`].
    pub slot: Slot,
    /// The wanted state as the agent last read it.
    pub wanted: WantedState,
    /// The recording's directory. It is fixed on joining, so that no later command can redirect the files.
    pub output: PathBuf,
    index: usize,
    segment: Segment,
}

impl<M: Medium> Membership<M> {
    /// Takes over the slot `index`, which [`Board::join`] has just claimed.
    pub fn of_joined(board: Board<M>, index: usize, slot: Slot, segment: &Segment) -> Result<Self> {
        let wanted = board.wanted()?;
        let output = wanted.session.output().into();
        Ok(Self { board, slot, wanted, output, index, segment: segment.clone() })
    }

    /// Carries out a call of the state machine, and returns its reply.
    pub fn call(&mut self, call: BoardCall) -> Result<Option<Event>> {
        let board = &self.board;
        let reply = match call {
            BoardCall::ReadWanted => {
                self.wanted = board.wanted()?;
                Event::WantedRead
            }
            BoardCall::CheckCoveringAgent(agent) => {
                let member = board.member_if(agent.slot_index, |slot| slot.process == agent.process)?;
                Event::CoveringAgentChecked { is_serving: member.is_some_and(|member| member.is_serving()) }
            }
            BoardCall::ReadOthers => {
                Event::OthersRead(board.members_where(|slot| slot.process != self.slot.process)?)
            }
            BoardCall::CountAgents => {
                Event::AgentsCounted { is_alone: board.count_live_members().is_ok_and(|count| count <= 1) }
            }
            BoardCall::StopOrder { order_id } => {
                board.stop(Some(order_id))?;
                Event::OrderStopped
            }
            BoardCall::Refuse { order_id, why } => {
                board.refuse(order_id, &why)?;
                Event::CalledOff
            }
            BoardCall::Abandon { id, why } => {
                board.abandon(id, &why)?;
                Event::CalledOff
            }
            BoardCall::Fire { schedule_id, fired, trigger } => {
                let cause = trigger.map(|trigger| trigger.describe_cause(&describe_agent(&self.slot)));
                Event::Fired(board.fire(schedule_id, fired, cause)?.retention)
            }
            BoardCall::PublishSlot => return self.publish_slot().map(|()| None),
        };
        Ok(Some(reply))
    }

    /// Tells the controllers that the agent has carried out the state that it last read.
    pub fn answer(&mut self, activity: Activity, is_covered: bool) -> Result<()> {
        self.slot.activity = activity;
        self.slot.is_covered = is_covered;
        self.slot.acknowledged = self.wanted.sequence;
        self.publish_slot()
    }

    /// Notes in the slot how the saving of a snapshot went.
    pub fn set_snapshot_outcome(&mut self, snapshot: WindowNumber, error: Option<String>) {
        let has_windows =
            self.wanted.order.is_some() || self.wanted.schedule(ScheduleKind::Windows).is_some();
        self.slot.set_snapshot_outcome(snapshot, error, has_windows);
    }

    pub fn publish_slot(&self) -> Result<()> {
        self.board.answer(self.index, &self.slot)
    }

    /// Reads the slot as others see it. That is `None` once it is free or belongs to another process.
    pub fn read_own_slot(&self) -> Result<Option<Member>> {
        self.board.member_if(self.index, |slot| slot.process == self.slot.process)
    }

    /// Returns whether no serving agent of `members` has a lower slot. The first agent does whatever a
    /// session must do only once.
    pub fn is_first_among(&self, members: &[Member]) -> bool {
        members.iter().all(|member| !member.is_serving() || member.index >= self.index)
    }

    /// Returns how many agents the session has on this node, at least 1. Ranks that are measured from their
    /// launch arm before the others have joined, so the launcher's number counts if it is larger.
    pub fn agents_on_node(&self) -> usize {
        let launched = self.slot.rank.and_then(|_| rank::local_ranks_of(self.slot.process.pid));
        self.slots_up_to_last_live().max(launched.unwrap_or(0) as usize)
    }

    /// Returns an upper bound of the number of live agents. It is close, because an agent takes the lowest
    /// free slot. An exact count would have each of thousands of agents read every other's slot.
    fn slots_up_to_last_live(&self) -> usize {
        let slots_used = self.board.header().map_or(0, |header| header.slots_used);
        for index in (self.index + 1..slots_used).rev() {
            if let Ok(Some(member)) = self.board.member_if(index, |_| true)
                && member.is_live()
            {
                return index + 1;
            }
        }
        self.index + 1
    }

    /// Keeps the slot live for a while after this agent has ended, for the same process's next agent.
    pub fn announce_absence(&mut self) -> Result<()> {
        self.board.announce_absence(self.index, &mut self.slot)
    }

    pub fn leave(&self) {
        if let Err(error) = self.board.leave(self.index) {
            note!(Warn, "cannot leave {} tidily: {error}", self.segment);
        }
        self.board.release_claim();
    }
}

impl Membership<Shm> {
    /// Joins the session, or begins it. Returns `None` if `process` has an agent in it already.
    pub fn join(settings: &Settings, process: ProcessId, outside: bool) -> Result<Option<Self>> {
        let initial = InitialContents { wanted: WantedState::new(settings), slots: Vec::new() };
        let slot = Slot { rank: Rank::of_process(process.pid), ..Slot::new(process, outside) };
        let membership = Self::join_with(&settings.segment, &initial, slot)?;
        if let Some(membership) = &membership {
            membership.connect_mailbox();
        }
        Ok(membership)
    }

    /// Puts a new board in the place of a removed or damaged one, or joins the board that another agent has
    /// put there.
    pub fn restore_board(&mut self) -> Result<()> {
        note!(Warn, "the board of {} was removed or damaged; putting it back", self.segment);
        let members = self.board.members().unwrap_or_default();
        let initial = InitialContents {
            wanted: self.board.wanted().unwrap_or_else(|_| self.wanted.clone()),
            slots: members.into_iter().filter(Member::is_live).map(|member| member.slot).collect(),
        };
        self.board.discard();
        // Everything is replaced, because another run may have begun a board with its own directory meanwhile.
        *self = Self::join_with(&self.segment, &initial, self.slot.clone())?.ok_or(Error::Gone)?;
        self.connect_mailbox();
        Ok(())
    }

    fn join_with(segment: &Segment, initial: &InitialContents, mut slot: Slot) -> Result<Option<Self>> {
        let began = Instant::now();
        loop {
            let board = Board::new(Shm::open_or_create(segment)?);
            match board.join(initial, &mut slot) {
                Ok(Some(index)) => return Self::of_joined(board, index, slot, segment).map(Some),
                Ok(None) => return Ok(None),
                // The last agent to leave has removed the board since it was opened.
                Err(Error::Gone) if began.elapsed() < JOIN_TIMEOUT => {}
                Err(Error::Exiting) if began.elapsed() < JOIN_TIMEOUT => std::thread::sleep(JOIN_RETRY_DELAY),
                Err(error) => {
                    // A half-made board would only be in the way of the next session.
                    let _ = board.remove_if_dead();
                    return Err(error);
                }
            }
        }
    }

    /// Lets the job's threads wake the control thread while that sleeps on the board.
    fn connect_mailbox(&self) {
        MAILBOX.set_board_futex(self.board.command_futex_address().unwrap_or(0));
    }
}
