//! Gives a session its commands, and waits until every agent has carried them out.

use std::time::{Duration, Instant};

use super::{
    Bell, Board, Error, Header, Issued, Medium, Member, Order, Presence, Request, Result, Session, Shm,
    forward,
};
use crate::clock;
use crate::name::Segment;
use crate::process::Stat;
use crate::recording::{WindowNumber, directory};

/// Nobody rings when an agent dies, so we look this often.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// The agents close a timed window themselves. If they are this late, we do.
const OVERDUE_NS: u64 = 1_000_000_000;

pub struct Client {
    pub session: Session,
    pub timeout: Duration,
    /// Where we send commands on to, if the session's agents do not.
    forward: Option<Segment>,
    /// Told what went wrong while no controller was there.
    tell: Option<fn(&str)>,
}

pub struct Started {
    pub order: Order,
    /// False if the window was open already.
    pub is_new: bool,
}

impl Started {
    pub fn new_order(self) -> Result<Order> {
        let window = self.order.window;
        let refusal = || {
            Error::Declined(format!("window {window} is open already; close it with `perftap stop` first"))
        };
        self.is_new.then_some(self.order).ok_or_else(refusal)
    }
}

impl Client {
    pub fn new(session: Session, timeout: Duration) -> Self {
        Self { session, timeout, forward: None, tell: None }
    }

    pub fn telling(self, tell: fn(&str)) -> Self {
        Self { tell: Some(tell), ..self }
    }

    pub fn forwarding_to(self, segment: Option<&Segment>) -> Self {
        let by_agents = self.session.wanted.session.forward.clone();
        Self { forward: segment.filter(|segment| Some(segment.to_string()) != by_agents).cloned(), ..self }
    }

    pub fn forwards_itself(&self) -> bool {
        self.forward.is_some()
    }

    /// Sends on a command that our own agents have carried out, or finds out how they fared with it.
    pub fn forward(&self, command: u32) -> Result<()> {
        let outcome = match &self.forward {
            Some(segment) if *segment == self.session.segment => {
                Err(format!("{segment} is the session's own segment; name AMD's"))
            }
            Some(segment) => forward::send(segment, command, self.timeout),
            None => self
                .session
                .members
                .iter()
                .find_map(|member| member.slot.unforwarded.clone())
                .map_or(Ok(()), Err),
        };
        outcome.map_err(|why| Error::Silent(format!("perftap has obeyed, but {why}")))
    }

    /// All or nothing: if an agent fails or is silent, the others undo their start.
    pub fn start(&mut self, request: &Request) -> Result<Started> {
        let Issued { wanted, changed } = self.issue(|board| board.start(request))?;
        let order =
            wanted.order.ok_or_else(|| Error::Declined("the session did not take the start".into()))?;
        if let Err(silence) = self.wait_for_answers(wanted.sequence) {
            if changed {
                self.session.board.abandon(order.id, "an agent did not answer")?;
                // If no agent got as far as a file, nobody else removes the directory.
                let _ = std::fs::remove_dir(directory::window_path(wanted.session.output(), order.window));
                return Err(silence.context("no window was opened"));
            }
            return Err(silence);
        }
        if let Some(why) = self.session.wanted.abandonment(order.id) {
            return Err(Error::Declined(format!("no window was opened: {why}")));
        }
        // A job that ended the moment after it began measuring has still left its window.
        let has_file =
            || directory::parts(wanted.session.output(), order.window).is_ok_and(|parts| !parts.is_empty());
        if !self.session.is_live() && !has_file() {
            return Err(self.absence());
        }
        Ok(Started { order, is_new: changed })
    }

    /// Closes the open window, or with `only` just that order's. Returns whether there was one.
    pub fn stop(&mut self, only: Option<u64>) -> Result<bool> {
        let Issued { wanted, changed } = self.issue(|board| board.stop(only))?;
        self.wait_for_answers(wanted.sequence)
            .map_err(|silence| silence.context("the window will close when it runs again"))?;
        Ok(changed)
    }

    pub fn exit(&mut self) -> Result<()> {
        let issued = self.issue(Board::exit)?;
        self.wait_for_answers(issued.wanted.sequence)?;
        // Waits for the last agent's lock, so that the segments are gone when we return.
        let _ = self.session.board.remove_if_dead();
        Ok(())
    }

    /// Returns once a timed window has closed, which it does early if `is_cancelled` or its job ends.
    pub fn see_through(&mut self, order: &Order, is_cancelled: impl Fn() -> bool) -> Result<()> {
        let overdue_ns = clock::monotonic_ns().saturating_add(order.duration_ns.unwrap_or(0)) + OVERDUE_NS;
        loop {
            let bell = self.look()?.command_bell;
            let is_over = !self.session.wanted.is_open(order.id) || !self.session.is_live();
            if is_over || is_cancelled() || clock::monotonic_ns() > overdue_ns {
                break;
            }
            self.session.board.medium.wait(Bell::Command, bell, 5 * LOOK_EVERY);
        }
        match self.stop(Some(order.id)) {
            Err(Error::Absent(_)) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    pub fn refresh(&mut self) -> Result<()> {
        self.look()?;
        if self.session.is_live() { Ok(()) } else { Err(self.absence()) }
    }

    /// Fails if an agent could not write all of `window`.
    pub fn check_whole(&self, window: WindowNumber) -> Result<()> {
        let mut failures = self.session.members.iter().filter_map(|member| member.slot.failure.as_ref());
        let failure = failures.rfind(|(failed, _)| *failed == window);
        failure
            .map_or(Ok(()), |(_, why)| Err(Error::Declined(format!("window {window} is not whole: {why}"))))
    }

    fn issue(&mut self, command: impl Fn(&Board<Shm>) -> Result<Issued>) -> Result<Issued> {
        let issued = match command(&self.session.board) {
            Err(Error::Gone) if self.reopen() => command(&self.session.board),
            outcome => outcome,
        };
        let issued = issued.map_err(|error| match error {
            Error::Gone | Error::Exiting => self.absence(),
            other => other,
        })?;
        self.session.wanted = issued.wanted.clone();
        let Some(tell) = self.tell else { return Ok(issued) };
        if let Some(notice) = &issued.wanted.notice {
            tell(&format!("earlier, {notice}"));
            // It is shown again next time if this fails.
            let _ = self.session.board.dismiss_notice();
        }
        self.session.losses().iter().for_each(|loss| tell(loss));
        Ok(issued)
    }

    /// Follows the board that a live agent puts in the place of one that was removed.
    fn reopen(&mut self) -> bool {
        let began = Instant::now();
        loop {
            if let Ok(session) = Session::read(&self.session.segment) {
                self.session = session;
                return true;
            }
            let may_come_back =
                self.session.board.members().is_ok_and(|members| members.iter().any(Member::is_live));
            if !may_come_back || began.elapsed() > self.timeout {
                return false;
            }
            self.session.board.medium.ring(Bell::Command);
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn look(&mut self) -> Result<Header> {
        if self.session.board.medium.is_unlinked() {
            self.reopen();
        }
        let board = &self.session.board;
        let header = board.header()?;
        // In this order: an agent that calls an order off does so before it answers.
        (self.session.members, self.session.wanted) = (board.members()?, board.wanted()?);
        Ok(header)
    }

    fn wait_for_answers(&mut self, sequence: u32) -> Result<()> {
        let began = Instant::now();
        let asked: Vec<_> =
            self.session.members.iter().filter(|m| m.is_serving()).map(|m| m.slot.process).collect();
        loop {
            let bell = self.look()?.answer_bell;
            let silent = self.session.members.iter().filter(|member| !member.slot.has_carried_out(sequence));
            let was_lost =
                |member: &&Member| member.presence == Presence::Lost && asked.contains(&member.slot.process);
            // A killed process drops its claim a moment before it ends, so a loss must last to count.
            let waiting: Vec<&Member> =
                silent.filter(|member| member.is_serving() || was_lost(member)).collect();
            if waiting.is_empty() {
                return Ok(());
            }
            let Some(left) = self.timeout.checked_sub(began.elapsed()) else {
                let reasons: Vec<String> =
                    waiting.iter().take(8).map(|member| self.silence(member)).collect();
                let timeout = humantime::format_duration(self.timeout);
                let message = format!(
                    "{} of {} agents did not answer in {timeout}: {}",
                    waiting.len(),
                    asked.len().max(waiting.len()),
                    reasons.join("; ")
                );
                return Err(Error::Silent(message));
            };
            self.session.board.medium.wait(Bell::Answer, bell, left.min(LOOK_EVERY));
        }
    }

    fn silence(&self, member: &Member) -> String {
        let pid = member.slot.process.pid;
        if !member.slot.outside && Stat::read(pid).is_some_and(|stat| stat.is_stopped()) {
            format!("pid {pid} is stopped; continue it with `kill -CONT {pid}`")
        } else if member.presence == Presence::Here {
            format!("the agent of pid {pid} is busy or stopped; try a longer --timeout")
        } else {
            self.session.describe_loss(member)
        }
    }

    fn absence(&self) -> Error {
        Session::absence(self.session.name(), &self.session.segment)
    }
}
