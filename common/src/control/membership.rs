//! How agents come to a board, answer on it and leave it.

use super::board::Locked;
use super::{Activity, Bell, Board, EXIT, Error, MAX_AGENTS, Medium, Result, STOP, Slot, Wanted, Word};
use crate::process::ProcessId;
use crate::recording::numbering;

/// For how long an agent that has announced its absence is waited for. Loading a large program
/// from a network file system takes seconds.
const ABSENCE_NS: u64 = 10_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Here,
    /// Its process is between two agents, as during `exec`.
    Expected,
    /// Its process runs on without an agent.
    Lost,
    Dead,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub index: usize,
    pub slot: Slot,
    pub presence: Presence,
}

impl Member {
    /// Whether it keeps the session alive.
    pub fn is_live(&self) -> bool {
        matches!(self.presence, Presence::Here | Presence::Expected)
    }

    /// Whether it can be expected to carry out commands.
    pub fn is_serving(&self) -> bool {
        self.is_live() && self.slot.activity != Activity::Leaving
    }
}

/// What a board that was removed or damaged under a live job passes on to the one put in its place.
#[derive(Clone, Debug)]
pub struct Remains {
    pub wanted: Wanted,
    pub members: Vec<Slot>,
}

impl<M: Medium> Board<M> {
    pub fn members(&self) -> Result<Vec<Member>> {
        self.members_where(|_| true)
    }

    /// Looks up the presence of those slots only that pass `filter`.
    pub fn members_where(&self, filter: impl Fn(&Slot) -> bool) -> Result<Vec<Member>> {
        let mut members = Vec::new();
        for index in 0..self.header()?.slots_used {
            members.extend(self.member_if(index, &filter)?);
        }
        Ok(members)
    }

    fn has_live_member(&self) -> Result<bool> {
        Ok(self.first_slot(|member| member.is_some_and(|member| member.is_live()))?.is_some())
    }

    fn first_free_slot(&self) -> Result<usize> {
        let vacated =
            self.first_slot(|member| member.is_none_or(|member| member.presence == Presence::Dead))?;
        let unused = Some(self.header()?.slots_used).filter(|used| *used < MAX_AGENTS);
        vacated.or(unused).ok_or(Error::Full)
    }

    /// Of those that have been used.
    fn first_slot(&self, is_it: impl Fn(Option<Member>) -> bool) -> Result<Option<usize>> {
        for index in 0..self.header()?.slots_used {
            if is_it(self.member_if(index, |_| true)?) {
                return Ok(Some(index));
            }
        }
        Ok(None)
    }

    /// `None` for a slot that is free, or does not pass `filter`.
    pub fn member_if(&self, index: usize, filter: impl Fn(&Slot) -> bool) -> Result<Option<Member>> {
        let Some(slot) = self.slot(index)?.filter(&filter) else { return Ok(None) };
        if self.medium.is_claimed(index) {
            return Ok(Some(Member { index, slot, presence: Presence::Here }));
        }
        // Read again: an agent announces its absence just before its claim lapses.
        let member = |slot| Member { index, presence: self.presence_of_unclaimed(index, &slot), slot };
        Ok(self.slot(index)?.filter(&filter).map(member))
    }

    fn presence_of_unclaimed(&self, index: usize, slot: &Slot) -> Presence {
        if !self.medium.is_running(slot.shown_process()) {
            Presence::Dead
        } else if self.medium.now_ns() < slot.expected_until_ns {
            Presence::Expected
        } else if self.medium.is_claimed(index) {
            // It came back between our two looks.
            Presence::Here
        } else {
            Presence::Lost
        }
    }

    /// Claims a slot for `slot.process`, and begins the session from `first` if it has no live
    /// agent. Returns `None` if that process has an agent already.
    ///
    /// Until it answers, the newcomer counts as not having carried out the current state.
    pub fn join(&self, first: &Remains, slot: &mut Slot) -> Result<Option<usize>> {
        let locked = self.lock()?;
        // Others wait meanwhile, so this looks up as few agents' presence as it can.
        let find_own = || Ok(self.members_where(|other| other.process == slot.process)?.pop());
        let own = match self.wanted().and_then(|_| Ok((self.has_live_member()?, find_own()?))) {
            Ok((true, own)) => own,
            Err(Error::Version(other)) if self.has_claims() => return Err(Error::Version(other)),
            Ok(_) | Err(Error::Version(_) | Error::Damaged) => {
                self.begin(&locked, first, slot.process, true).and_then(|()| find_own())?
            }
            Err(Error::Gone) => self.begin(&locked, first, slot.process, false).and_then(|()| find_own())?,
            Err(error) => return Err(error),
        };
        let wanted = self.wanted()?;
        let index = match &own {
            Some(member) if member.presence == Presence::Here => return Ok(None),
            Some(member) => member.index,
            None if wanted.exit => return Err(Error::Exiting),
            None => self.first_free_slot()?,
        };
        slot.joined_ns = own.map_or_else(|| self.medium.now_ns(), |member| member.slot.joined_ns);
        slot.acknowledged = wanted.sequence.wrapping_sub(1);
        self.medium.claim(index)?;
        self.write_slot(index, Some(slot)).inspect_err(|_| self.medium.release())?;
        self.set_slots_used(&locked, self.header()?.slots_used.max(index + 1))?;
        Ok(Some(index))
    }

    fn has_claims(&self) -> bool {
        (0..MAX_AGENTS).any(|index| self.medium.is_claimed(index))
    }

    /// A word left beside a dead board was meant for the dead. One with no board is meant for `job`,
    /// unless it is a stop or an exit from before the job began.
    fn begin(
        &self,
        locked: &Locked<'_, M>,
        first: &Remains,
        job: ProcessId,
        after_death: bool,
    ) -> Result<()> {
        let mut wanted = first.wanted.clone();
        if self.medium.remove_shared_word() {
            wanted.add_notice(
                "other users could write the command word, so it was replaced and its command ignored; \
                 a command that comes before the job needs umask 022",
            );
        }
        let is_older = self.medium.is_word_older_than(job);
        let mut word = self.medium.read_word(Word::default())?;
        let is_stale = is_older && word.value != wanted.word && matches!(word.value, STOP | EXIT);
        if is_stale && word.value == EXIT && !after_death {
            wanted.add_notice("the command word held an exit from before the job began, which was ignored");
        }
        if after_death || is_stale {
            word = self.medium.write_word(wanted.word)?;
        }
        self.format(locked, || {
            self.commit(locked, &wanted)?;
            self.remember(locked, first.wanted.sequence, Word { value: first.wanted.word, ..word })?;
            for (index, slot) in first.members.iter().enumerate() {
                self.write_slot(index, Some(&self.expected(slot)))?;
            }
            self.set_slots_used(locked, first.members.len())
        })
    }

    fn expected(&self, slot: &Slot) -> Slot {
        Slot { expected_until_ns: self.medium.now_ns() + ABSENCE_NS, ..slot.clone() }
    }

    pub fn answer(&self, index: usize, slot: &Slot) -> Result<()> {
        self.write_slot(index, Some(slot))?;
        self.medium.ring(Bell::Answer);
        Ok(())
    }

    /// Keeps the slot live for a while after its claim lapses, for the same process's next agent.
    /// That is noted in `slot`, so that a later answer does not take it back.
    pub fn announce_absence(&self, index: usize, slot: &mut Slot) -> Result<()> {
        *slot = self.expected(slot);
        self.answer(index, slot)
    }

    /// Frees the slot. The last one out removes both segments, and frees the number of a window that
    /// has not begun.
    pub fn leave(&self, index: usize) -> Result<()> {
        let outcome = self.lock().and_then(|locked| {
            self.write_slot(index, None)?;
            self.medium.release();
            if !self.has_live_member()? {
                if let Ok(wanted) = self.wanted()
                    && let Some(order) = &wanted.order
                    && order.begins_ns().is_none_or(|begins_ns| begins_ns > self.medium.now_ns())
                {
                    numbering::give_back(wanted.session.output(), order.window);
                }
                self.remove(&locked);
            }
            Ok(())
        });
        self.medium.ring(Bell::Answer);
        outcome
    }

    /// Removes both segments if every process that had a slot has ended. Returns whether it did.
    pub fn remove_if_dead(&self) -> Result<bool> {
        let locked = self.lock()?;
        let is_dead = match self.members() {
            Ok(members) => members.iter().all(|member| member.presence == Presence::Dead),
            Err(Error::Gone | Error::Damaged | Error::Version(_)) => !self.has_claims(),
            Err(error) => return Err(error),
        };
        if is_dead {
            self.remove(&locked);
        }
        Ok(is_dead)
    }

    /// Takes a board that cannot be read out of the way, so that another can be put in its place.
    pub fn discard(&self) {
        if let Ok(_locked) = self.lock() {
            self.medium.unlink_board();
        }
        self.medium.ring(Bell::Command);
    }

    /// The word goes first: without its board, a leftover word would be taken for a command.
    fn remove(&self, _: &Locked<'_, M>) {
        self.medium.unlink_word();
        self.medium.unlink_board();
    }
}
