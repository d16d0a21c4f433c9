//! How the wanted state changes, and how the command word is kept in step with it.
//!
//! Every change happens under the board's lock, in three steps: commit the state, store the word,
//! remember the word. Whoever takes the lock next finishes the steps of a process that died between
//! them, so our own store is never taken for a bare command.

use super::board::Locked;
use super::state::shortened;
use super::{
    Begins, Bell, Board, EXIT, Error, Header, Medium, Request, Result, Retention, START, STOP, Wanted, Word,
};
use crate::recording::numbering::{self, Agreed};

/// The state after a command.
#[derive(Debug)]
pub struct Issued {
    pub wanted: Wanted,
    /// False if the session was in that state already.
    pub changed: bool,
    pub before: Wanted,
}

impl<M: Medium> Board<M> {
    pub fn start(&self, request: &Request) -> Result<Issued> {
        self.issue(|wanted| self.take(wanted, request))
    }

    /// Closes the open window and cancels what is pending; with `only`, just that order or schedule.
    pub fn stop(&self, only: Option<u64>) -> Result<Issued> {
        self.issue(|wanted| Ok(close(wanted, only, self.medium.now_ns())))
    }

    pub fn exit(&self) -> Result<Issued> {
        self.issue(|wanted| Ok(exit(wanted, self.medium.now_ns())))
    }

    /// Lets an order that is held begin.
    pub fn release(&self, order_id: u64, begins: Begins) -> Result<Issued> {
        self.issue(|wanted| {
            let order =
                wanted.order.as_mut().filter(|order| order.id == order_id && order.begins_ns().is_none());
            Ok(order.map(|order| order.begins = begins).map(|()| START))
        })
    }

    /// Calls off an order or a schedule that some agent could not carry out.
    pub fn abandon(&self, id: u64, why: &str) -> Result<Issued> {
        self.issue(|wanted| Ok(abandon(wanted, id, why, false)))
    }

    /// The same, from an agent that will write nothing for the order. If it is the only one, on the
    /// only node, then nobody will.
    pub fn refuse(&self, id: u64, why: &str) -> Result<Issued> {
        self.issue(|wanted| {
            let is_alone = wanted.order.as_ref().is_some_and(|order| order.clock.is_none())
                && self.members()?.iter().filter(|member| member.is_live()).count() <= 1;
            Ok(abandon(wanted, id, why, is_alone))
        })
    }

    /// Opens or saves a schedule's next window, unless another agent has since it had `fired` times.
    pub fn fire(&self, id: u64, fired: u32, cause: Option<String>) -> Result<Option<Retention>> {
        let mut retention = None;
        self.issue(|wanted| {
            let is_due = wanted.begun().is_none();
            let Some(schedule) =
                wanted.schedule.take_if(|schedule| is_due && (schedule.id, schedule.fired) == (id, fired))
            else {
                return Ok(None);
            };
            retention = self.fire_schedule(wanted, schedule, cause.map(shortened));
            Ok(Some(word_of(wanted)))
        })?;
        Ok(retention)
    }

    pub fn snapshot(
        &self,
        label: Option<&str>,
        agreed: Option<Agreed>,
    ) -> Result<(Issued, Option<Retention>)> {
        let mut retention = None;
        let issued = self.issue(|wanted| {
            let Some(mut schedule) = wanted.schedule.clone().filter(|_| wanted.is_recording()) else {
                return Err(Error::Declined(
                    "no flight recorder is running; start one with `perftap start --last 30s`".into(),
                ));
            };
            let window = self.save(wanted, label.map(Into::into).or(schedule.label.clone()), agreed, None)?;
            retention = schedule.add_window(wanted.session.output(), window);
            wanted.schedule = Some(schedule);
            Ok(Some(0))
        })?;
        Ok((issued, retention))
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
            let before = wanted.clone();
            let word = change(&mut wanted)?;
            if let Some(word) = word {
                self.publish(&locked, &mut wanted, word, word != 0)?;
            }
            Ok(Issued { wanted, changed: word.is_some(), before })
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
            START => self.take(wanted, &Request::default())?,
            STOP => close(wanted, None, self.medium.now_ns()),
            EXIT => exit(wanted, self.medium.now_ns()),
            other => {
                return Err(Error::Declined(format!(
                    "the command word was set to {other}, which was ignored; \
                     store 4 to start, 5 to stop or 6 to exit"
                )));
            }
        };
        Ok(())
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

/// While anything is open or pending the word is 4, so that a bare 5 is a change.
pub(super) fn word_of(wanted: &Wanted) -> u32 {
    if wanted.begun().is_some() || wanted.schedule.is_some() { START } else { STOP }
}

/// Takes an order back. Its number is free again only if no agent can write under it: if the order
/// was still held, or if the caller knows that it `is_unwritten`.
pub(super) fn withdraw(wanted: &mut Wanted, id: u64, is_unwritten: bool) -> bool {
    let Some(order) = wanted.order.take_if(|order| order.id == id) else { return false };
    if is_unwritten || order.begins_ns().is_none() {
        numbering::give_back(wanted.session.output(), order.window);
    } else {
        numbering::cancel(wanted.session.output(), order.window);
    }
    wanted.last_window = wanted.previous_window;
    if let Some(schedule) = &mut wanted.schedule {
        schedule.kept.retain(|window| *window != order.window);
    }
    true
}

fn abandon(wanted: &mut Wanted, id: u64, why: &str, is_unwritten: bool) -> Option<u32> {
    let was_there =
        withdraw(wanted, id, is_unwritten) || wanted.schedule.take_if(|schedule| schedule.id == id).is_some();
    if was_there {
        wanted.abandoned = Some((id, shortened(why.into())));
    }
    was_there.then(|| word_of(wanted))
}

fn close(wanted: &mut Wanted, only: Option<u64>, now_ns: u64) -> Option<u32> {
    let is_meant = |id: u64| only.is_none_or(|only| only == id);
    let was_pending = wanted.schedule.take_if(|schedule| is_meant(schedule.id)).is_some();
    let order =
        wanted.order.as_ref().filter(|order| is_meant(order.id)).map(|order| (order.id, order.begins));
    match order {
        Some((id, Begins::Held { .. })) => _ = withdraw(wanted, id, false),
        // Agents stop listening just before the instant, so some may open it, and must then discard it.
        Some((id, Begins::At(at_ns))) if now_ns < at_ns => {
            abandon(wanted, id, "it was stopped before it could begin", false);
        }
        Some(_) => wanted.order = None,
        None => {}
    }
    (was_pending || order.is_some()).then(|| word_of(wanted))
}

fn exit(wanted: &mut Wanted, now_ns: u64) -> Option<u32> {
    close(wanted, None, now_ns);
    (!std::mem::replace(&mut wanted.exit, true)).then_some(EXIT)
}
