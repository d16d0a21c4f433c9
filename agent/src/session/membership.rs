//! An agent's place on its session's board, kept even when the board is removed under it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use perftap_common::control::{Board, Error, Member, Remains, Result, Shm, Slot, Wanted};
use perftap_common::name::Segment;
use perftap_common::process::ProcessId;
use perftap_common::rank::Rank;
use perftap_common::settings::Settings;

use crate::runtime::diagnostics::note;
use crate::runtime::mailbox::MAILBOX;

/// For how long we wait for a session of the same name to finish exiting.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct Seat {
    pub board: Board<Shm>,
    pub slot: Slot,
    /// The last state that we read.
    pub wanted: Wanted,
    /// Fixed when we join, so that no later command can send our files elsewhere.
    pub output: PathBuf,
    index: usize,
    segment: Segment,
}

impl Seat {
    /// `None` if `process` has an agent in this session already.
    pub fn take(settings: &Settings, process: ProcessId, outside: bool) -> Result<Option<Self>> {
        let first = Remains { wanted: Wanted::new(settings), members: Vec::new() };
        let seat = Self::join(
            &settings.segment,
            &first,
            Slot { rank: Rank::of_process(process.pid), ..Slot::new(process, outside) },
        )?;
        seat.iter().for_each(Self::listen);
        Ok(seat)
    }

    fn join(segment: &Segment, first: &Remains, mut slot: Slot) -> Result<Option<Self>> {
        let began = Instant::now();
        loop {
            let board = Board::new(Shm::open_or_create(segment)?);
            match board.join(first, &mut slot) {
                // The last one out has removed the board that we opened.
                Err(Error::Gone) if began.elapsed() < PATIENCE => {}
                Err(Error::Exiting) if began.elapsed() < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(5))
                }
                Err(error) => {
                    // Half a session would only be in the next one's way.
                    let _ = board.remove_if_dead();
                    return Err(error);
                }
                Ok(None) => return Ok(None),
                Ok(Some(index)) => {
                    let wanted = board.wanted()?;
                    let output = wanted.session.output().into();
                    return Ok(Some(Self { board, slot, wanted, output, index, segment: segment.clone() }));
                }
            }
        }
    }

    fn listen(&self) {
        MAILBOX.wake_me_at(self.board.command_futex_address().unwrap_or(0));
    }

    /// Puts a board in the place of ours, or joins the one that another agent has put there.
    pub fn restore(&mut self) -> Result<()> {
        note!(Warn, "the board of {} was removed or damaged; putting it back", self.segment);
        let members = self.board.members().unwrap_or_default();
        let remains = Remains {
            wanted: self.board.wanted().unwrap_or_else(|_| self.wanted.clone()),
            members: members
                .into_iter()
                .filter(|member| member.is_live())
                .map(|member| member.slot)
                .collect(),
        };
        self.board.discard();
        let seat = Self::join(&self.segment, &remains, self.slot.clone())?.ok_or(Error::Gone)?;
        // A board that another run has begun meanwhile has its own directory and numbers.
        *self = seat;
        self.listen();
        Ok(())
    }

    /// Whether no other of `members` comes before us. What a session does just once, its first agent does.
    pub fn is_first_among<'a>(&self, members: impl IntoIterator<Item = &'a Member>) -> bool {
        members.into_iter().all(|member| !member.is_serving() || member.index >= self.index)
    }

    /// Reads our slot as others see it, which is `None` once it is free or another process's.
    pub fn member(&self) -> Result<Option<Member>> {
        self.board.member_if(self.index, |slot| slot.process == self.slot.process)
    }

    pub fn answer(&self) -> Result<()> {
        self.board.answer(self.index, &self.slot)
    }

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
