//! Gives a session its commands, and waits until every agent has carried them out.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use perftap_common::control::{self, Bell, Issued, Medium, Member, Order, Presence, Request, forward};
use perftap_common::name::Segment;
use perftap_common::process::Stat;
use perftap_common::recording::{WindowNumber, directory};

use crate::console;
use crate::failure::Failure;
use crate::sessions::{self, Named, Session};

/// Nobody rings when an agent dies, so we look this often.
const LOOK_EVERY: Duration = Duration::from_millis(20);

pub struct Client {
    pub session: Session,
    timeout: Duration,
    /// Where we send commands on to, if the session's agents do not.
    forward: Option<Segment>,
}

pub struct Started {
    pub order: Order,
    /// False if the window was open already.
    pub is_new: bool,
}

impl Client {
    pub fn new(session: Session, timeout: Duration) -> Self {
        Self { session, timeout, forward: None }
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
        Ok(outcome.map_err(|why| Failure::NoAnswer(format!("perftap has obeyed, but {why}")))?)
    }

    /// All or nothing: if an agent fails or is silent, the others undo their start.
    pub fn start(&mut self, request: &Request) -> Result<Started> {
        let Issued { wanted, changed } = self.issue(|board| board.start(request))?;
        let order = wanted.order.ok_or_else(|| anyhow!("the session did not take the start"))?;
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
            bail!("no window was opened: {why}");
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
        let issued = self.issue(control::Board::exit)?;
        self.wait_for_answers(issued.wanted.sequence)?;
        // Waits for the last agent's lock, so that the segments are gone when we return.
        let _ = self.session.board.remove_if_dead();
        Ok(())
    }

    /// Sleeps while `order` is open and its job lives, until `is_cancelled`.
    pub fn wait_while_open(&mut self, order: &Order, is_cancelled: impl Fn() -> bool) -> Result<()> {
        loop {
            let bell = self.look()?.command_bell;
            if !self.session.wanted.is_open(order.id) || !self.session.is_live() || is_cancelled() {
                return Ok(());
            }
            self.session.board.medium.wait(Bell::Command, bell, 5 * LOOK_EVERY);
        }
    }

    /// What went wrong in the agents' recording of `window`.
    pub fn failures(&self, window: WindowNumber) -> Vec<String> {
        let failures = self.session.members.iter().filter_map(|member| member.slot.failure.clone());
        failures.filter(|(failed, _)| *failed == window).map(|(_, why)| why).collect()
    }

    fn issue(
        &mut self,
        command: impl Fn(&control::Board<control::Shm>) -> control::Result<Issued>,
    ) -> Result<Issued> {
        let issued = match command(&self.session.board) {
            Err(control::Error::Gone) if self.reopen() => command(&self.session.board),
            outcome => outcome,
        };
        let issued = issued.map_err(|error| match error {
            control::Error::Gone | control::Error::Exiting => self.absence(),
            control::Error::Busy => Failure::NoAnswer(error.to_string()).into(),
            other => other.into(),
        })?;
        self.session.wanted = issued.wanted.clone();
        if let Some(notice) = &issued.wanted.notice {
            console::tell(&format!("earlier, {notice}"));
            // It is shown again next time if this fails.
            let _ = self.session.board.dismiss_notice();
        }
        self.session.losses().iter().for_each(|loss| console::tell(loss));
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

    fn look(&mut self) -> Result<control::Header> {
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
                log::debug!("command {sequence} was answered in {:?}", began.elapsed());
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
                return Err(Failure::NoAnswer(message).into());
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
            sessions::lost_agent(member, self.session.name())
        }
    }

    fn absence(&self) -> anyhow::Error {
        sessions::absence(&Named { name: self.session.name().clone(), segment: self.session.segment.clone() })
            .into()
    }
}
