//! The operations that controllers and agents perform on a session's board.

use std::path::Path;
use std::time::Duration;

use super::layout::{Header, Layout, Locked};
use super::medium::{CommandWord, EXIT, Medium, STOP, WakeChannel};
use super::retention::Retention;
use super::slot::{Member, Presence, Slot};
use super::state::{Begins, WantedState};
use super::transaction::{self, Issued};
use super::transition::{Change, StartRequest};
use crate::control::error::{Error, Result};
use crate::control::limits::{MAX_AGENTS, REVISION_OF_WINDOWS_BESIDE_RECORDER};
use crate::process::{Pid, ProcessId};
use crate::recording::numbering::AgreedNumber;
use crate::spec::Spec;

/// An agent that has announced its absence counts as live for this long. Loading a large program from
/// a network file system takes seconds.
const ABSENCE_TIMEOUT_NS: u64 = 10_000_000_000;

/// What a new board starts with. That is a fresh state and no slots, or else what is left of a board
/// that was removed or damaged under a live job.
#[derive(Clone, Debug)]
pub struct InitialContents {
    pub wanted: WantedState,
    pub slots: Vec<Slot>,
}

/// One process's view of a session's board. The *board* is the segment of shared memory that holds the
/// wanted state, which commands change, and one [`Slot`] for each agent, in which that agent answers.
///
/// The medium is private, so whatever a process does to a board is one of these methods.
pub struct Board<M> {
    layout: Layout<M>,
}

/// These methods read the board, and take no lock.
impl<M: Medium> Board<M> {
    pub fn new(medium: M) -> Self {
        Self { layout: Layout { medium } }
    }

    fn medium(&self) -> &M {
        &self.layout.medium
    }

    /// Reads the header. A board that is not ready yet gives [`Error::Gone`].
    pub fn header(&self) -> Result<Header> {
        self.layout.read_header()
    }

    pub fn wanted(&self) -> Result<WantedState> {
        self.layout.read_wanted()
    }

    /// Returns `None` for a free slot.
    pub fn slot(&self, index: usize) -> Result<Option<Slot>> {
        self.layout.read_slot(index)
    }

    pub fn members(&self) -> Result<Vec<Member>> {
        self.members_where(|_| true)
    }

    /// Returns the members whose slots pass `filter`. It saves looking up the presence of the others.
    pub fn members_where(&self, filter: impl Fn(&Slot) -> bool) -> Result<Vec<Member>> {
        let mut members = Vec::new();
        for index in 0..self.header()?.slots_used {
            members.extend(self.member_if(index, &filter)?);
        }
        Ok(members)
    }

    /// Returns `None` for a slot that is free, or does not pass `filter`.
    pub fn member_if(&self, index: usize, filter: impl Fn(&Slot) -> bool) -> Result<Option<Member>> {
        let Some(slot) = self.slot(index)?.filter(&filter) else { return Ok(None) };
        if self.medium().is_claimed(index) {
            return Ok(Some(Member { index, slot, presence: Presence::Here }));
        }
        // The slot is read again, because an agent announces its absence just before its claim ends.
        let Some(slot) = self.slot(index)?.filter(&filter) else { return Ok(None) };
        Ok(Some(Member { index, presence: self.presence_of_unclaimed(index, &slot), slot }))
    }

    pub fn count_live_members(&self) -> Result<usize> {
        Ok(self.members()?.iter().filter(|member| member.is_live()).count())
    }

    /// Returns whether the board has been removed since it was opened.
    pub fn is_unlinked(&self) -> bool {
        self.medium().is_unlinked()
    }

    /// Sleeps until the agents are woken, unless they have been since `header` was read. Returns whether it has
    /// timed out.
    pub fn wait_for_command(&self, header: &Header, timeout: Duration) -> bool {
        self.medium().wait(WakeChannel::Command, header.command_wakes, timeout)
    }

    /// Returns the futex through which another thread of this process can end `wait_for_command`.
    pub fn command_futex_address(&self) -> Option<usize> {
        self.medium().wake_address(WakeChannel::Command)
    }

    /// Sleeps until an agent answers or leaves, unless one has since `header` was read.
    pub fn wait_for_answer(&self, header: &Header, timeout: Duration) {
        self.medium().wait(WakeChannel::Answer, header.answer_wakes, timeout);
    }

    fn presence_of_unclaimed(&self, index: usize, slot: &Slot) -> Presence {
        if !self.medium().is_running(slot.shown_process()) {
            Presence::Dead
        } else if self.medium().now_ns() < slot.expected_until_ns {
            Presence::Expected
        } else if self.medium().is_claimed(index) {
            // The process's next agent has joined since the first check.
            Presence::Here
        } else {
            Presence::Lost
        }
    }

    fn has_live_member(&self) -> Result<bool> {
        Ok(self.find_used_slot(|member| member.is_some_and(|member| member.is_live()))?.is_some())
    }

    /// Returns whether any agent is alive. This works on a board that cannot be read.
    fn has_claims(&self) -> bool {
        (0..MAX_AGENTS).any(|index| self.medium().is_claimed(index))
    }

    fn find_free_slot(&self) -> Result<usize> {
        let vacated =
            self.find_used_slot(|member| member.is_none_or(|member| member.presence == Presence::Dead))?;
        let never_used = Some(self.header()?.slots_used).filter(|used| *used < MAX_AGENTS);
        vacated.or(never_used).ok_or(Error::Full)
    }

    /// Returns the first index that passes `predicate`, among the slots that have ever been used.
    fn find_used_slot(&self, predicate: impl Fn(Option<Member>) -> bool) -> Result<Option<usize>> {
        for index in 0..self.header()?.slots_used {
            if predicate(self.member_if(index, |_| true)?) {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }
}

/// These methods are the commands. Each returns without waiting for the agents to answer.
impl<M: Medium> Board<M> {
    /// Orders a window, or sets a schedule if the request has a timing.
    pub fn start(&self, request: &StartRequest) -> Result<Issued> {
        let request = self.adapt_to_oldest_agent(request)?;
        transaction::issue(&self.layout, |transition| {
            if transition.would_share_session(&request) {
                self.check_agents_can_share()?;
            }
            transition.start(&request)
        })
    }

    /// Fails if an agent would drop the second schedule from the board, or its flight recorder's history.
    fn check_agents_can_share(&self) -> Result<()> {
        let old_members =
            self.members_where(|slot| slot.revision < Some(REVISION_OF_WINDOWS_BESIDE_RECORDER))?;
        let Some(old) = old_members.iter().find(|member| member.is_serving()) else { return Ok(()) };
        Err(Error::Declined(format!(
            "the agent of pid {} is of an older perftap, which cannot run a flight recorder beside windows or a \
             schedule; end what it has with `perftap stop` first, or launch the job again",
            old.slot.shown_process().pid
        )))
    }

    /// Returns a request that every agent of the session understands, or fails if one cannot measure it. An
    /// old agent that joins later reports the events that it does not understand as unsupported.
    fn adapt_to_oldest_agent(&self, request: &StartRequest) -> Result<StartRequest> {
        // Most requests need no look at the slots, of which there can be thousands.
        if Spec::default().with(&request.changes).event_beyond_first_release().is_none() {
            return Ok(request.clone());
        }
        let old_members = self.members_where(|slot| slot.revision.is_none())?;
        let Some(old) = old_members.iter().find(|member| member.is_serving()) else {
            return Ok(request.clone());
        };
        let changes = request.changes.without_scales();
        match Spec::default().with(&changes).event_beyond_first_release() {
            None => Ok(StartRequest { changes, ..request.clone() }),
            Some(name) => Err(Error::Declined(format!(
                "the agent of pid {} is of an older perftap, which cannot measure {name}; give an event with no \
                 modifiers but :u and :k, or launch the job again",
                old.slot.shown_process().pid
            ))),
        }
    }

    /// Lets an armed order begin.
    pub fn release(&self, order_id: u64, begins: Begins) -> Result<Issued> {
        transaction::issue(&self.layout, |transition| Ok(transition.release(order_id, begins)))
    }

    /// Closes the window and cancels the schedules. With `only`, it affects just that order or schedule.
    pub fn stop(&self, only: Option<u64>) -> Result<Issued> {
        transaction::issue(&self.layout, |transition| Ok(transition.stop(only)))
    }

    /// Stops everything, and tells the agents to leave.
    pub fn exit(&self) -> Result<Issued> {
        transaction::issue(&self.layout, |transition| Ok(transition.exit()))
    }

    /// Calls off an order or a schedule that some agent could not carry out.
    pub fn abandon(&self, id: u64, why: &str) -> Result<Issued> {
        transaction::issue(&self.layout, |transition| Ok(transition.abandon(id, why, false)))
    }

    /// Calls off an order for which the calling agent will write nothing. If that is the only agent on
    /// the only node, then nobody will, and the window's number is free again.
    pub fn refuse(&self, order_id: u64, why: &str) -> Result<Issued> {
        transaction::issue(&self.layout, |transition| {
            let is_alone = transition.has_local_order() && self.count_live_members()? <= 1;
            Ok(transition.abandon(order_id, why, is_alone))
        })
    }

    /// Fires the schedule, unless another agent has done so since it had `fired` times.
    pub fn fire(&self, schedule_id: u64, fired: u32, cause: Option<String>) -> Result<Issued> {
        transaction::issue(&self.layout, |transition| Ok(transition.fire(schedule_id, fired, cause)))
    }

    /// Orders a snapshot of the flight recorder.
    pub fn snapshot(&self, label: Option<&str>, agreed: Option<AgreedNumber>) -> Result<Issued> {
        transaction::issue(&self.layout, |transition| transition.snapshot(label, agreed))
    }

    /// Removes the notice, after a controller has shown it.
    pub fn dismiss_notice(&self) -> Result<Issued> {
        transaction::issue(&self.layout, |transition| Ok(transition.dismiss_notice()))
    }

    /// Turns a bare command into a change of the wanted state. It takes no lock if there is none.
    pub fn import_bare_command(&self, header: &Header) -> Result<()> {
        if transaction::is_behind(&self.layout, header)? {
            transaction::issue(&self.layout, |_| Ok(Change::Nothing))?;
        }
        Ok(())
    }

    /// Returns false only if the command word is still as `header` knows it.
    pub fn may_have_bare_command(&self, header: &Header) -> bool {
        transaction::is_behind(&self.layout, header).unwrap_or(true)
    }

    /// Carries out `--keep`, after every agent has closed the new window. `has_failed` says whether any
    /// of them could not take part in it.
    pub fn apply_retention(&self, retention: &Retention, output: &Path, has_failed: bool) {
        retention.apply(self.medium(), output, has_failed);
    }

    /// Asks the agents to start their region servers.
    pub fn request_region_servers(&self) -> Result<()> {
        self.layout.set_wants_region_servers()?;
        self.wake_agents();
        Ok(())
    }

    /// Tells the agents that the rank `pid` has joined below one that takes itself for a rank.
    pub fn announce_nested_rank(&self, pid: Pid) -> Result<()> {
        self.layout.set_nested_rank(pid)?;
        self.wake_agents();
        Ok(())
    }

    pub fn wake_agents(&self) {
        self.medium().wake(WakeChannel::Command);
    }
}

/// With these methods an agent joins, answers and leaves.
impl<M: Medium> Board<M> {
    /// Claims a slot for `slot.process` and returns its index, or `None` if that process has an agent
    /// already. If the session has no live agent, it begins again from `initial`.
    ///
    /// Until the new agent answers, it counts as not having carried out the current state.
    pub fn join(&self, initial: &InitialContents, slot: &mut Slot) -> Result<Option<usize>> {
        let locked = self.layout.lock()?;
        // Other agents wait for the lock meanwhile, so this looks up the presence of as few as it can.
        let find_own =
            || -> Result<_> { Ok(self.members_where(|other| other.process == slot.process)?.pop()) };
        let begin_session = |follows_dead_board| {
            self.begin_session(&locked, initial, slot.process, follows_dead_board)?;
            find_own()
        };
        let own = match self.wanted().and_then(|_| Ok((self.has_live_member()?, find_own()?))) {
            Ok((true, own)) => own,
            Err(Error::Version(other)) if self.has_claims() => return Err(Error::Version(other)),
            Ok((false, _)) | Err(Error::Version(_) | Error::Damaged) => begin_session(true)?,
            Err(Error::Gone) => begin_session(false)?,
            Err(error) => return Err(error),
        };
        let wanted = self.wanted()?;
        let index = match &own {
            Some(member) if member.presence == Presence::Here => return Ok(None),
            Some(member) => member.index,
            None if wanted.exit => return Err(Error::Exiting),
            None => self.find_free_slot()?,
        };
        slot.joined_ns = own.map_or_else(|| self.medium().now_ns(), |member| member.slot.joined_ns);
        slot.acknowledged = wanted.sequence.wrapping_sub(1);
        self.medium().claim(index)?;
        self.layout.write_slot(index, slot).inspect_err(|_| self.release_claim())?;
        self.layout.set_slots_used(&locked, self.header()?.slots_used.max(index + 1))?;
        Ok(Some(index))
    }

    /// Writes the agent's slot, and wakes the controllers.
    pub fn answer(&self, index: usize, slot: &Slot) -> Result<()> {
        self.layout.write_slot(index, slot)?;
        self.medium().wake(WakeChannel::Answer);
        Ok(())
    }

    /// Keeps the slot live for a while after its claim ends, for the same process's next agent. The
    /// time is also set in `slot`, so that a later answer does not undo it.
    pub fn announce_absence(&self, index: usize, slot: &mut Slot) -> Result<()> {
        slot.expected_until_ns = self.medium().now_ns() + ABSENCE_TIMEOUT_NS;
        self.answer(index, slot)
    }

    /// Gives up the claim, and leaves the slot as it is.
    pub fn release_claim(&self) {
        self.medium().release_claim();
    }

    /// Frees the slot. The last agent to leave removes both segments, and frees the number of a window
    /// that has not begun.
    pub fn leave(&self, index: usize) -> Result<()> {
        let outcome = self.layout.lock().and_then(|locked| {
            self.layout.free_slot(index)?;
            self.release_claim();
            if !self.has_live_member()? {
                if let Ok(wanted) = self.wanted()
                    && let Some(order) = &wanted.order
                    && order.begins_ns().is_none_or(|begins_ns| begins_ns > self.medium().now_ns())
                {
                    self.medium().give_back_window(wanted.session.output(), order.window);
                }
                self.remove_segments(&locked);
                // A controller that waits for the end of a window sleeps where the agents do.
                self.wake_agents();
            }
            Ok(())
        });
        self.medium().wake(WakeChannel::Answer);
        outcome
    }

    /// Removes both segments if every process that had a slot has ended. Returns whether it did.
    pub fn remove_if_dead(&self) -> Result<bool> {
        let locked = self.layout.lock()?;
        let is_dead = match self.members() {
            Ok(members) => members.iter().all(|member| member.presence == Presence::Dead),
            Err(Error::Gone | Error::Damaged | Error::Version(_)) => !self.has_claims(),
            Err(error) => return Err(error),
        };
        if is_dead {
            self.remove_segments(&locked);
        }
        Ok(is_dead)
    }

    /// Removes a board that cannot be read, so that another can be put in its place.
    pub fn discard(&self) {
        if let Ok(_locked) = self.layout.lock() {
            self.medium().unlink_board();
        }
        self.wake_agents();
    }

    /// Writes a new board, and decides what becomes of a command word that exists already.
    ///
    /// A word beside a dead board was meant for the dead job, and is ignored. A word with no board is
    /// meant for `job`, unless it holds a stop or an exit from before the job began.
    fn begin_session(
        &self,
        locked: &Locked<'_, M>,
        initial: &InitialContents,
        job: ProcessId,
        follows_dead_board: bool,
    ) -> Result<()> {
        let (layout, medium) = (&self.layout, self.medium());
        let mut wanted = initial.wanted.clone();
        if medium.remove_shared_word() {
            wanted.add_notice(
                "other users could write the command word, so it was replaced and its command ignored; \
                 a command that comes before the job needs umask 022",
            );
        }
        let is_older = medium.is_word_older_than(job);
        let mut word = medium.read_word(CommandWord::default())?;
        let is_stale = is_older && word.value != wanted.word && matches!(word.value, STOP | EXIT);
        if is_stale && word.value == EXIT && !follows_dead_board {
            wanted.add_notice("the command word held an exit from before the job began, which was ignored");
        }
        if follows_dead_board || is_stale {
            word = medium.write_word(wanted.word)?;
        }
        layout.format(locked, || {
            layout.commit(locked, &wanted)?;
            // A word that still holds another value now counts as a bare command.
            layout.set_known_word(locked, wanted.sequence, CommandWord { value: wanted.word, ..word })?;
            for (index, slot) in initial.slots.iter().enumerate() {
                let expected_until_ns = medium.now_ns() + ABSENCE_TIMEOUT_NS;
                layout.write_slot(index, &Slot { expected_until_ns, ..slot.clone() })?;
            }
            layout.set_slots_used(locked, initial.slots.len())
        })
    }

    /// The word is removed first, because a word without a board would be taken for a command.
    fn remove_segments(&self, _: &Locked<'_, M>) {
        self.medium().unlink_word();
        self.medium().unlink_board();
    }
}
