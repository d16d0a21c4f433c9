//! Puts a transition on the board, and keeps the command word in step with it.
//!
//! Every change takes three steps under the board's lock: commit the state, store the word, and record
//! the word in the header. If a process dies between two steps, the next holder of the lock finishes
//! them. A value that perftap has stored is therefore never mistaken for a bare command.

use super::layout::{Header, Layout, Locked};
use super::medium::{CommandWord, Medium, START, STOP, WakeChannel};
use super::retention::Retention;
use super::state::WantedState;
use super::transition::{Change, Transition};
use crate::control::error::Result;
use crate::control::limits::truncate_message;

/// The outcome of a command.
#[derive(Debug)]
pub struct Issued {
    /// The state before the command.
    pub before: WantedState,
    /// The state after the command.
    pub wanted: WantedState,
    /// This is false if the session was in that state already.
    pub changed: bool,
    /// The removal that the caller must apply, if the command has added a window under `--keep`.
    pub retention: Option<Retention>,
}

/// Applies `command` to the current state under the lock, and wakes the agents if anything has changed.
pub(super) fn issue<M: Medium>(
    layout: &Layout<M>,
    command: impl FnOnce(&mut Transition<'_, M>) -> Result<Change>,
) -> Result<Issued> {
    let transaction = Transaction { layout, locked: layout.lock()? };
    let header = layout.read_header()?;
    let outcome = transaction.catch_up(&header).and_then(|wanted| transaction.apply(wanted, command));
    // A command that has failed may still have taken in a bare one.
    let has_changed = layout.read_header()?.sequence != header.synced_sequence;
    drop(transaction);
    if has_changed {
        layout.medium.wake(WakeChannel::Command);
    }
    outcome
}

/// Returns whether a transaction would find a bare command, a replaced word or an unfinished change.
/// This takes no lock.
pub(super) fn is_behind<M: Medium>(layout: &Layout<M>, header: &Header) -> Result<bool> {
    let word = layout.medium.read_word(header.known_word)?;
    Ok(header.synced_sequence != header.sequence
        || is_bare_command(word, header.known_word)
        || word.inode != header.known_word.inode)
}

/// A writer that truncates the segment leaves 0 there for a moment, so 0 is never a command.
fn is_bare_command(word: CommandWord, known: CommandWord) -> bool {
    word.value != 0 && word.value != known.value
}

/// The board while its lock is held.
struct Transaction<'a, M: Medium> {
    layout: &'a Layout<M>,
    locked: Locked<'a, M>,
}

impl<M: Medium> Transaction<'_, M> {
    /// Finishes the change of a process that has died, takes in a bare command, and returns the state.
    fn catch_up(&self, header: &Header) -> Result<WantedState> {
        let mut wanted = self.layout.read_wanted()?;
        let is_synced = header.synced_sequence == header.sequence;
        let known = if is_synced { header.known_word } else { self.sync_word(&wanted)? };
        let word = self.layout.medium.read_word(known)?;
        if word.inode != known.inode {
            let moved = CommandWord { inode: word.inode, ..known };
            self.layout.set_known_word(&self.locked, wanted.sequence, moved)?;
        }
        if is_bare_command(word, known) {
            wanted.word = word.value;
            wanted.must_store_word = false;
            if let Err(error) = self.transition(&mut wanted).obey_bare_command(word.value) {
                wanted.notice = Some(truncate_message(error.to_string()));
                // After a start that has failed, the next bare start must again be a change of the value.
                if word.value == START {
                    wanted.word = STOP;
                    wanted.must_store_word = true;
                }
            }
            self.publish(&mut wanted)?;
        }
        Ok(wanted)
    }

    fn apply(
        &self,
        mut wanted: WantedState,
        command: impl FnOnce(&mut Transition<'_, M>) -> Result<Change>,
    ) -> Result<Issued> {
        let before = wanted.clone();
        let mut transition = self.transition(&mut wanted);
        let change = command(&mut transition)?;
        let retention = transition.retention;
        match change {
            Change::Nothing => return Ok(Issued { before, wanted, changed: false, retention }),
            Change::State => wanted.must_store_word = false,
            Change::StateAndWord(value) => {
                wanted.word = value;
                wanted.must_store_word = true;
            }
        }
        self.publish(&mut wanted)?;
        Ok(Issued { before, wanted, changed: true, retention })
    }

    fn transition<'a>(&'a self, wanted: &'a mut WantedState) -> Transition<'a, M> {
        Transition::new(wanted, &self.layout.medium, self.layout.medium.now_ns())
    }

    /// Takes all three steps for the next state.
    fn publish(&self, wanted: &mut WantedState) -> Result<()> {
        wanted.sequence = wanted.sequence.wrapping_add(1);
        self.layout.commit(&self.locked, wanted)?;
        self.sync_word(wanted)?;
        Ok(())
    }

    /// Takes the second and third step for a committed state, and returns the word.
    fn sync_word(&self, wanted: &WantedState) -> Result<CommandWord> {
        let word = if wanted.must_store_word {
            self.layout.medium.write_word(wanted.word)?
        } else {
            CommandWord { value: wanted.word, ..self.layout.read_header()?.known_word }
        };
        self.layout.set_known_word(&self.locked, wanted.sequence, word)?;
        Ok(word)
    }
}
