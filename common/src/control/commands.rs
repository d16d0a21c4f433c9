//! How the wanted state changes, and how the command word is kept in step with it.
//!
//! Every change happens under the board's lock, in three steps: commit the state, store the word,
//! remember the word. Whoever takes the lock next finishes the steps of a process that died between
//! them, so our own store is never taken for a bare command.

use super::board::Locked;
use super::state::shortened;
use super::{Bell, Board, EXIT, Error, Header, Medium, Order, Result, START, STOP, Wanted, Word};
use crate::recording::{WindowNumber, directory};
use crate::spec::Changes;

/// What a start asks for, beyond the session's defaults.
#[derive(Clone, Debug, Default)]
pub struct Request {
    pub label: Option<String>,
    pub changes: Changes,
    pub duration_ns: Option<u64>,
}

/// The state after a command.
#[derive(Debug)]
pub struct Issued {
    pub wanted: Wanted,
    /// False if the session was in that state already.
    pub changed: bool,
}

impl<M: Medium> Board<M> {
    pub fn start(&self, request: &Request) -> Result<Issued> {
        self.issue(|wanted| self.open(wanted, request))
    }

    /// Closes the open window; with `only`, only if it is that order's.
    pub fn stop(&self, only: Option<u64>) -> Result<Issued> {
        self.issue(|wanted| Ok(only.is_none_or(|id| wanted.is_open(id)).then(|| close(wanted)).flatten()))
    }

    pub fn exit(&self) -> Result<Issued> {
        self.issue(|wanted| Ok(exit(wanted)))
    }

    /// Calls off an order that some agent could not carry out. Its number becomes free again.
    pub fn abandon(&self, order_id: u64, why: &str) -> Result<Issued> {
        self.issue(|wanted| {
            let Some(order) = wanted.order.take_if(|order| order.id == order_id) else { return Ok(None) };
            wanted.last_window = order.window.0.checked_sub(1).filter(|n| *n > 0).map(WindowNumber);
            wanted.abandoned = Some((order_id, shortened(why.into())));
            Ok(Some(STOP))
        })
    }

    /// Removes the notice that a controller has shown.
    pub fn dismiss_notice(&self) -> Result<Issued> {
        self.issue(|wanted| Ok(wanted.notice.take().map(|_| 0)))
    }

    /// Turns a bare change of the word into a change of the board. Takes no lock if there is none.
    pub fn promote(&self, header: &Header) -> Result<()> {
        let word = self.medium.read_word(header.known)?;
        if header.settled != header.sequence || is_news(word, header.known) || word.file != header.known.file
        {
            self.issue(|_| Ok(None))?;
        }
        Ok(())
    }

    /// `change` returns `None` if it changed nothing, else the value to store (0 for none).
    fn issue(&self, change: impl FnOnce(&mut Wanted) -> Result<Option<u32>>) -> Result<Issued> {
        let locked = self.lock()?;
        let before = self.header()?;
        let outcome = self.catch_up(&locked, &before).and_then(|mut wanted| {
            let word = change(&mut wanted)?;
            if let Some(word) = word {
                self.publish(&locked, &mut wanted, word, word != 0)?;
            }
            Ok(Issued { wanted, changed: word.is_some() })
        });
        let moved = self.header()?.sequence != before.settled;
        drop(locked);
        if moved {
            self.medium.ring(Bell::Command);
        }
        outcome
    }

    /// Finishes a dead process's command, then takes in what a bare writer has stored since.
    fn catch_up(&self, locked: &Locked<'_, M>, header: &Header) -> Result<Wanted> {
        let mut wanted = self.wanted()?;
        let known =
            if header.settled == header.sequence { header.known } else { self.settle(locked, &wanted)? };
        let word = self.medium.read_word(known)?;
        if word.file != known.file {
            self.remember(locked, wanted.sequence, Word { file: word.file, ..known })?;
        }
        if is_news(word, known) {
            match self.obey(&mut wanted, word.value) {
                Ok(()) => self.publish(locked, &mut wanted, word.value, false)?,
                Err(error) => {
                    wanted.notice = Some(shortened(error.to_string()));
                    // A start that failed must leave room for the next 4 to be a change.
                    let failed_start = word.value == START;
                    self.publish(
                        locked,
                        &mut wanted,
                        if failed_start { STOP } else { word.value },
                        failed_start,
                    )?;
                }
            }
        }
        Ok(wanted)
    }

    fn obey(&self, wanted: &mut Wanted, value: u32) -> Result<()> {
        match value {
            START => self.open(wanted, &Request::default())?,
            STOP => close(wanted),
            EXIT => exit(wanted),
            other => {
                return Err(Error::Declined(format!(
                    "the command word was set to {other}, which was ignored; \
                     store 4 to start, 5 to stop or 6 to exit"
                )));
            }
        };
        Ok(())
    }

    fn open(&self, wanted: &mut Wanted, request: &Request) -> Result<Option<u32>> {
        if wanted.exit {
            return Err(Error::Exiting);
        }
        if wanted.order.is_some() {
            return Ok(None);
        }
        let output = wanted.session.output();
        let window = self
            .medium
            .reserve_window(output, wanted.last_window)
            .map_err(|error| Error::Declined(directory::explain(output, &error)))?;
        wanted.last_window = Some(window);
        let spec = wanted.session.defaults.with(&request.changes);
        let turn = wanted.turn;
        wanted.turn = turn.wrapping_add((!spec.later_sets.is_empty()).into());
        wanted.order = Some(Order {
            id: self.medium.now_ns(),
            window,
            label: request.label.clone(),
            spec: spec.for_window(turn as usize),
            duration_ns: request.duration_ns,
        });
        Ok(Some(START))
    }

    fn publish(&self, locked: &Locked<'_, M>, wanted: &mut Wanted, word: u32, store: bool) -> Result<()> {
        wanted.sequence = wanted.sequence.wrapping_add(1);
        wanted.store_word = store;
        if word != 0 {
            wanted.word = word;
        }
        self.commit(locked, wanted)?;
        self.settle(locked, wanted).map(drop)
    }

    fn settle(&self, locked: &Locked<'_, M>, wanted: &Wanted) -> Result<Word> {
        let known = if wanted.store_word {
            self.medium.write_word(wanted.word)?
        } else {
            Word { value: wanted.word, ..self.header()?.known }
        };
        self.remember(locked, wanted.sequence, known)?;
        Ok(known)
    }
}

/// A writer that truncates the segment leaves 0 there for a moment, so 0 is never a command.
fn is_news(word: Word, known: Word) -> bool {
    word.value != 0 && word.value != known.value
}

fn close(wanted: &mut Wanted) -> Option<u32> {
    wanted.order.take().map(|_| STOP)
}

fn exit(wanted: &mut Wanted) -> Option<u32> {
    wanted.order = None;
    (!std::mem::replace(&mut wanted.exit, true)).then_some(EXIT)
}
