//! Gives a session its commands, and waits until every agent has carried them out.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::{
    Begins, Bell, Board, Error, Header, Issued, Medium, Member, Order, Presence, Request, Result, Session,
    Shm, Wanted, forward,
};
use crate::clock;
use crate::name::Segment;
use crate::process::Stat;
use crate::recording::numbering::Agreed;
use crate::recording::{WindowNumber, directory};

/// Nobody rings when an agent dies, so we look this often.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// The agents close a timed window themselves. If they are this late, we do.
const OVERDUE_NS: u64 = 1_000_000_000;

/// How long a command waits for the agents, unless it is told.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Client {
    pub session: Session,
    /// The state that the last command found.
    pub before: Wanted,
    pub timeout: Duration,
    /// Slots whose agents have been waited for in vain, and are not again in the same start.
    given_up: Vec<usize>,
    /// Where we send commands on to, if the session's agents do not.
    forward: Option<Segment>,
    /// Told what went wrong while no controller was there.
    tell: Option<fn(&str)>,
}

pub struct Started {
    /// `None` if the start waits for a time or a trigger.
    pub order: Option<Order>,
    /// The order's or the schedule's.
    pub id: u64,
    /// False if that was there already.
    pub is_new: bool,
    /// For one that waits, the last window that was on disk before it.
    pub after: Option<WindowNumber>,
}

impl Started {
    /// For [`Client::stop`] to close just its window, or with none its schedule too.
    pub fn order_id(&self) -> Option<u64> {
        self.order.as_ref().map(|order| order.id)
    }

    pub fn if_new(self) -> Result<Self> {
        let what = self
            .order
            .as_ref()
            .map_or("a start is pending".into(), |order| format!("window {} is open", order.window));
        let refusal = Error::Declined(format!("{what} already; close it with `perftap stop` first"));
        self.is_new.then_some(self).ok_or(refusal)
    }
}

impl Client {
    pub fn new(session: Session, timeout: Duration) -> Self {
        Self {
            before: session.wanted.clone(),
            session,
            timeout,
            given_up: Vec::new(),
            forward: None,
            tell: None,
        }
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

    /// All or nothing, unless the request is partial: if an agent fails or is silent, or a rank has
    /// been killed, the others undo their start.
    pub fn start(&mut self, request: &Request) -> Result<Started> {
        self.given_up.clear();
        let killed = self.session.killed_ranks();
        if !killed.is_empty() && !request.is_partial {
            return Err(Error::Silent(format!(
                "no window was opened: {}; --partial goes on without",
                killed.join("; ")
            )));
        }
        let after =
            request.timing.as_ref().and_then(|_| directory::windows(self.session.output()).ok()?.pop());
        let Issued { wanted, changed, .. } = self.issue(|board| board.start(request))?;
        let order = wanted.order.clone().filter(|_| request.timing.is_none());
        let id =
            order.as_ref().map(|order| order.id).or(wanted.schedule.as_ref().map(|schedule| schedule.id));
        let id = id.ok_or_else(|| Error::Declined("the session did not take the start".into()))?;
        let started = Started { order, id, is_new: changed, after };
        self.confirm(&started, wanted.sequence, request.is_partial)?;
        Ok(started)
    }

    /// Has an armed order begin at an instant in the near future, and returns once it has.
    pub fn release(&mut self, started: &Started, at_ns: u64) -> Result<()> {
        let Issued { wanted, changed, .. } =
            self.issue(|board| board.release(started.id, Begins::At(at_ns)))?;
        if !changed {
            return Err(Error::Declined(
                "no window was opened: it was called off before it could begin".into(),
            ));
        }
        self.confirm(started, wanted.sequence, wanted.order.is_some_and(|order| order.is_partial))
    }

    /// Undoes a start, and removes what it has recorded.
    pub fn abandon(&mut self, started: &Started, why: &str) -> Result<()> {
        let issued = self.issue(|board| board.abandon(started.id, why))?;
        self.wait_for_answers(issued.wanted.sequence)
    }

    fn confirm(&mut self, started: &Started, sequence: u32, is_partial: bool) -> Result<()> {
        match self.wait_for_answers(sequence) {
            Err(Error::Silent(who)) if is_partial && self.has_any_answer(sequence) => {
                self.say(&format!("going on though {who}"))
            }
            Err(silence) if started.is_new => {
                // Those that have opened it remove their files before we say that there is none.
                let _ = self.abandon(started, "an agent did not answer");
                return Err(silence.context("no window was opened"));
            }
            outcome => outcome?,
        }
        if let Some(why) = self.session.wanted.abandonment(started.id) {
            return Err(Error::Declined(format!("no window was opened: {why}")));
        }
        let Some(window) = started.order.as_ref().map(|order| order.window) else { return Ok(()) };
        let failures = self.failures(window);
        if !failures.is_empty()
            && failures.len() == self.session.members.iter().filter(|member| member.is_serving()).count()
        {
            let _ = self.abandon(started, "no agent could take part");
            return Err(Error::Declined(format!("no window was opened: {}", failures.join("; "))));
        }
        failures
            .iter()
            .chain(&self.session.killed_ranks())
            .for_each(|why| self.say(&format!("going on though {why}")));
        // A job that ended the moment after it began measuring has still left its window.
        if self.session.is_live() || directory::has_parts(self.session.output(), window) {
            Ok(())
        } else {
            Err(self.absence())
        }
    }

    fn has_any_answer(&self, sequence: u32) -> bool {
        self.session.members.iter().any(|member| member.is_serving() && member.slot.has_carried_out(sequence))
    }

    fn say(&self, notice: &str) {
        self.tell.iter().for_each(|tell| tell(notice));
    }

    /// Returns the window, which the agents that answer have saved, with the silence of the others.
    pub fn snapshot(
        &mut self,
        label: Option<&str>,
        agreed: Option<Agreed>,
    ) -> Result<(WindowNumber, Result<()>)> {
        self.given_up.clear();
        let retention = Cell::new(None);
        let Issued { wanted, .. } = self.issue(|board| {
            let (issued, added) = board.snapshot(label, agreed)?;
            retention.set(added);
            Ok(issued)
        })?;
        let window = wanted
            .last_window
            .ok_or_else(|| Error::Declined("the session did not take the snapshot".into()))?;
        let answers = self.wait_for_answers(wanted.sequence);
        if let Some(retention) = retention.take().filter(|_| answers.is_ok()) {
            retention.apply(self.session.output(), !self.failures(window).is_empty());
        }
        Ok((window, answers.map_err(|silence| silence.context("the snapshot lacks some agents"))))
    }

    /// Closes the open window, or with `only` just that order's. Returns whether there was one.
    pub fn stop(&mut self, only: Option<u64>) -> Result<bool> {
        self.given_up.clear();
        let Issued { wanted, changed, .. } = self.issue(|board| board.stop(only))?;
        self.wait_for_answers(wanted.sequence)
            .map_err(|silence| silence.context("the window will close when it runs again"))?;
        Ok(changed)
    }

    pub fn exit(&mut self) -> Result<()> {
        self.given_up.clear();
        let issued = self.issue(Board::exit)?;
        self.wait_for_answers(issued.wanted.sequence)?;
        // Waits for the last agent's lock, so that the segments are gone when we return.
        let _ = self.session.board.remove_if_dead();
        Ok(())
    }

    /// Returns once a timed window has closed, or all of a schedule's have. That is early if
    /// `is_cancelled`, or the job ends.
    pub fn see_through(&mut self, started: &Started, is_cancelled: impl Fn() -> bool) -> Result<()> {
        let duration_ns = started.order.as_ref().and_then(|order| order.duration_ns);
        let overdue_ns =
            duration_ns.map(|duration_ns| clock::monotonic_ns().saturating_add(duration_ns) + OVERDUE_NS);
        loop {
            let bell = self.look()?.command_bell;
            let wanted = &self.session.wanted;
            let is_on = if started.order.is_some() {
                wanted.is_open(started.id)
            } else {
                wanted.schedule.is_some() || wanted.begun().is_some()
            };
            if !is_on
                || !self.session.is_live()
                || is_cancelled()
                || overdue_ns.is_some_and(|at_ns| clock::monotonic_ns() > at_ns)
            {
                break;
            }
            self.session.board.medium.wait(Bell::Command, bell, 5 * LOOK_EVERY);
        }
        match self.stop(started.order_id()) {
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
        self.failures(window)
            .pop()
            .map_or(Ok(()), |why| Err(Error::Declined(format!("window {window} is not whole: {why}"))))
    }

    /// Fails if a rank has been killed.
    pub fn check_ranks(&self) -> Result<()> {
        Some(self.session.killed_ranks())
            .filter(|killed| !killed.is_empty())
            .map_or(Ok(()), |killed| Err(Error::Silent(killed.join("; "))))
    }

    fn failures(&self, window: WindowNumber) -> Vec<String> {
        let failures = self.session.members.iter().filter_map(|member| member.slot.failure.clone());
        failures.filter(|(failed, _)| *failed == window).map(|(_, why)| why).collect()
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
        (self.session.wanted, self.before) = (issued.wanted.clone(), issued.before.clone());
        // A window that was called off before its instant was never more than armed, and has nothing to show.
        if let Some(order) = &mut self.before.order
            && issued.wanted.abandonment(order.id).is_some()
        {
            order.begins = Begins::Held { until_ns: None };
        }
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
            let has_hope = waiting.iter().any(|member| !self.given_up.contains(&member.index));
            let Some(left) = self.timeout.checked_sub(began.elapsed()).filter(|_| has_hope) else {
                let silent = waiting.iter().map(|member| member.index).collect();
                let reasons: Vec<String> =
                    waiting.iter().take(8).map(|member| self.silence(member)).collect();
                let timeout = humantime::format_duration(self.timeout);
                let message = format!(
                    "{} of {} agents did not answer in {timeout}: {}",
                    waiting.len(),
                    asked.len().max(waiting.len()),
                    reasons.join("; ")
                );
                self.given_up = silent;
                return Err(Error::Silent(message));
            };
            self.wait_for_slots(waiting, sequence, bell, left.min(LOOK_EVERY))?;
        }
    }

    /// Reads one slot for each answer, where a whole look would take longer than hundreds of agents do.
    fn wait_for_slots(
        &self,
        mut waiting: Vec<&Member>,
        sequence: u32,
        mut bell: u32,
        timeout: Duration,
    ) -> Result<()> {
        let (board, began) = (&self.session.board, Instant::now());
        while let Some((_, left)) = waiting.last().zip(timeout.checked_sub(began.elapsed())) {
            board.medium.wait(Bell::Answer, bell, left);
            let Ok(header) = board.header() else { break };
            bell = header.answer_bell;
            while let Some(member) = waiting.last()
                && board.slot(member.index)?.is_none_or(|slot| slot.has_carried_out(sequence))
            {
                waiting.pop();
            }
        }
        Ok(())
    }

    fn silence(&self, member: &Member) -> String {
        let (pid, who) = (member.slot.process.pid, member.slot.who());
        if !member.slot.outside && Stat::read(pid).is_some_and(|stat| stat.is_stopped()) {
            format!("{who} is stopped; continue it with `kill -CONT {pid}`")
        } else if member.presence == Presence::Here {
            format!("the agent of {who} is busy or stopped; try a longer --timeout")
        } else {
            self.session.describe_loss(member)
        }
    }

    fn absence(&self) -> Error {
        Session::absence(self.session.name(), &self.session.segment)
    }
}
