//! Gives a session its commands, and waits until every agent has carried them out.

use std::time::{Duration, Instant};

use super::error::{Error, Result};
use super::protocol::board::Board;
use super::protocol::layout::Header;
use super::protocol::schedule::{ScheduleKind, Timing};
use super::protocol::slot::{Member, Presence};
use super::protocol::state::{Begins, WantedState};
use super::protocol::transaction::Issued;
use super::protocol::transition::StartRequest;
use super::session::Session;
use super::shm::forward;
use super::shm::medium::Shm;
use super::silence;
use super::started::Started;
use crate::clock;
use crate::name::Segment;
use crate::recording::numbering::AgreedNumber;
use crate::recording::{WindowNumber, directory};

/// How long a command waits for the agents by default.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// An agent that dies wakes nobody, so a client that waits for answers reads all slots at this interval.
const ANSWER_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// A client that waits for a window to close checks the user's wish at this interval, and the job less often.
const WINDOW_POLL_INTERVAL: Duration = Duration::from_millis(100);
const POLLS_PER_READ_OF_BOARD: usize = 4;

/// The agents close a timed window themselves. If they are this late, the client does it.
const OVERDUE_TIMEOUT_NS: u64 = 1_000_000_000;

/// A controller's connection to one session on this machine.
pub struct Client {
    pub session: Session,
    /// The state that the last command found.
    pub before: WantedState,
    pub timeout: Duration,
    /// The slots whose agents have timed out. Undoing the same command does not wait for them again.
    timed_out_slots: Vec<usize>,
    /// The segment that this client forwards commands to, if the session's agents do not.
    forward: Option<Segment>,
    /// Receives warnings, and what went wrong while no controller was there.
    notice_handler: Option<fn(&str)>,
}

impl Client {
    pub fn new(session: Session, timeout: Duration) -> Self {
        Self {
            before: session.wanted.clone(),
            session,
            timeout,
            timed_out_slots: Vec::new(),
            forward: None,
            notice_handler: None,
        }
    }

    /// Has notices passed to `handler`. A client without one leaves them on the board.
    pub fn with_notice_handler(self, handler: fn(&str)) -> Self {
        Self { notice_handler: Some(handler), ..self }
    }

    /// Has [`Client::forward`] send to `segment`, unless the session's agents do that already.
    pub fn forwarding_to(self, segment: Option<&Segment>) -> Self {
        let by_agents = self.session.wanted.session.forward.clone();
        Self { forward: segment.filter(|segment| Some(segment.to_string()) != by_agents).cloned(), ..self }
    }

    /// Returns whether this client forwards commands to AMD's agent, instead of the session's agents.
    pub fn forwards_itself(&self) -> bool {
        self.forward.is_some()
    }

    /// Forwards a command that the session has carried out, or reports whether its agents could.
    pub fn forward(&self, command: u32) -> Result<()> {
        let failure = match &self.forward {
            Some(segment) if *segment == self.session.segment => {
                Some(format!("{segment} is the session's own segment; name AMD's"))
            }
            Some(segment) => {
                forward::send(segment, command, self.timeout).err().map(|error| error.to_string())
            }
            None => self.session.members.iter().find_map(|member| member.slot.forward_error.clone()),
        };
        match failure {
            Some(why) => Err(Error::Silent(format!("perftap has obeyed, but {why}"))),
            None => Ok(()),
        }
    }

    /// Starts a window or a schedule on all agents or on none. If an agent fails or is silent, or a rank
    /// has been killed, the others undo their start. A partial request goes on without such agents.
    pub fn start(&mut self, request: &StartRequest) -> Result<Started> {
        self.timed_out_slots.clear();
        let killed = self.session.describe_killed_ranks();
        if !killed.is_empty() && !request.is_partial {
            return Err(Error::Silent(format!(
                "no window was opened: {}; --partial goes on without",
                killed.join("; ")
            )));
        }
        let previous_window = match request.timing {
            Some(_) => directory::windows(self.session.output()).unwrap_or_default().pop(),
            None => None,
        };
        let Issued { wanted, changed, .. } = self.issue(|board| board.start(request))?;
        let kind = request.timing.as_ref().map(Timing::kind);
        let schedule_id = kind.and_then(|kind| wanted.schedule(kind)).map(|schedule| schedule.id);
        let order = wanted.order.filter(|_| request.timing.is_none());
        let id = match (&order, schedule_id) {
            (Some(order), _) => order.id,
            (None, Some(schedule_id)) => schedule_id,
            (None, None) => return Err(Error::Declined("the session did not take the start".into())),
        };
        let started = Started { order, id, kind, is_new: changed, previous_window };
        self.confirm_start(&started, wanted.sequence, request.is_partial)?;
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
        self.confirm_start(started, wanted.sequence, wanted.order.is_some_and(|order| order.is_partial))
    }

    /// Undoes a start, and removes what it has recorded.
    pub fn abandon(&mut self, started: &Started, why: &str) -> Result<()> {
        let issued = self.issue(|board| board.abandon(started.id, why))?;
        self.wait_for_answers(issued.wanted.sequence)
    }

    /// Saves the flight recorder. Returns the window, and an error beside it if some agents did not
    /// answer, because the others have saved their files all the same.
    pub fn snapshot(
        &mut self,
        label: Option<&str>,
        agreed: Option<AgreedNumber>,
    ) -> Result<(WindowNumber, Result<()>)> {
        self.timed_out_slots.clear();
        let Issued { wanted, retention, .. } = self.issue(|board| board.snapshot(label, agreed))?;
        let window = wanted
            .last_window
            .ok_or_else(|| Error::Declined("the session did not take the snapshot".into()))?;
        let answers = self.wait_for_answers(wanted.sequence);
        if let (Some(retention), Ok(())) = (&retention, &answers) {
            let has_failed = !self.failures_in(window).is_empty();
            self.session.board.apply_retention(retention, self.session.output(), has_failed);
        }
        Ok((window, answers.map_err(|error| error.with_consequence("the snapshot lacks some agents"))))
    }

    /// Closes the window and cancels the schedules, or with `only` just that one. Returns whether there
    /// was anything to stop.
    pub fn stop(&mut self, only: Option<u64>) -> Result<bool> {
        self.timed_out_slots.clear();
        let Issued { wanted, changed, .. } = self.issue(|board| board.stop(only))?;
        self.wait_for_answers(wanted.sequence)
            .map_err(|error| error.with_consequence("the window will close when it runs again"))?;
        Ok(changed)
    }

    /// Ends what a start has begun. A schedule of the other kind goes on.
    pub fn stop_started(&mut self, started: &Started) -> Result<()> {
        let Some(kind) = started.kind else { return self.stop(Some(started.id)).map(drop) };
        // The schedule goes first, so that it opens no further window.
        self.issue(|board| board.stop(Some(started.id)))?;
        let wanted = &self.session.wanted;
        let only = match (wanted.schedule(kind.other()), &wanted.order) {
            (None, _) => None,
            (Some(_), Some(order)) if kind == ScheduleKind::Windows => Some(order.id),
            (Some(_), _) => Some(started.id),
        };
        self.stop(only).map(drop)
    }

    /// Closes the window, and waits until the agents have left.
    pub fn exit(&mut self) -> Result<()> {
        self.timed_out_slots.clear();
        let issued = self.issue(Board::exit)?;
        self.wait_for_answers(issued.wanted.sequence)?;
        // This waits for the last agent's lock, so that the segments are gone when the command returns.
        let _ = self.session.board.remove_if_dead();
        Ok(())
    }

    /// Returns once a timed window has closed, or all the windows of a schedule have. It stops them
    /// earlier if `is_cancelled` says so, or if the job ends.
    pub fn wait_until_finished(&mut self, started: &Started, is_cancelled: impl Fn() -> bool) -> Result<()> {
        let duration_ns = started.order.as_ref().and_then(|order| order.duration_ns);
        let overdue_ns = duration_ns
            .map(|duration_ns| clock::monotonic_ns().saturating_add(duration_ns) + OVERDUE_TIMEOUT_NS);
        loop {
            let header = self.read_board()?;
            let wanted = &self.session.wanted;
            let is_active = match started.kind {
                None => wanted.has_order(started.id),
                Some(kind) => wanted.schedule(kind).is_some() || wanted.begun_order().is_some(),
            };
            if !is_active
                || !self.session.is_live()
                || is_cancelled()
                || overdue_ns.is_some_and(|overdue_ns| clock::monotonic_ns() > overdue_ns)
            {
                break;
            }
            // A command or the end of the session wakes this sleep, but a job that is killed does not.
            for _ in 0..POLLS_PER_READ_OF_BOARD {
                let has_timed_out = self.session.board.wait_for_command(&header, WINDOW_POLL_INTERVAL);
                if !has_timed_out || is_cancelled() {
                    break;
                }
            }
        }
        match self.stop_started(started) {
            Ok(()) | Err(Error::Absent(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Reads the session again, and fails if it has ended.
    pub fn refresh(&mut self) -> Result<()> {
        self.read_board()?;
        if self.session.is_live() { Ok(()) } else { Err(self.explain_absence()) }
    }

    /// Fails if an agent could not write all of `window`.
    pub fn check_whole(&self, window: WindowNumber) -> Result<()> {
        match self.failures_in(window).last() {
            Some(why) => Err(Error::Declined(format!("window {window} is not whole: {why}"))),
            None => Ok(()),
        }
    }

    /// Fails if a rank has been killed.
    pub fn check_ranks(&self) -> Result<()> {
        let killed = self.session.describe_killed_ranks();
        if killed.is_empty() { Ok(()) } else { Err(Error::Silent(killed.join("; "))) }
    }

    /// Waits for the answers to a start, and undoes it if they do not allow it to stand.
    fn confirm_start(&mut self, started: &Started, sequence: u32, is_partial: bool) -> Result<()> {
        match self.wait_for_answers(sequence) {
            Err(Error::Silent(who)) if is_partial && self.has_any_answer(sequence) => {
                self.notify(&format!("going on though {who}"))
            }
            Err(error) if started.is_new => {
                // The agents that have opened the window remove their files before the error is reported.
                let _ = self.abandon(started, "an agent did not answer");
                return Err(error.with_consequence("no window was opened"));
            }
            outcome => outcome?,
        }
        if let Some(why) = self.session.wanted.why_abandoned(started.id) {
            return Err(Error::Declined(format!("no window was opened: {why}")));
        }
        let Some(window) = started.order.as_ref().map(|order| order.window) else { return Ok(()) };
        let failures = self.failures_in(window);
        let serving = self.session.members.iter().filter(|member| member.is_serving()).count();
        if !failures.is_empty() && failures.len() == serving {
            let _ = self.abandon(started, "no agent could take part");
            return Err(Error::Declined(format!("no window was opened: {}", failures.join("; "))));
        }
        for why in failures.iter().chain(&self.session.describe_killed_ranks()) {
            self.notify(&format!("going on though {why}"));
        }
        // A job that ended just after it began measuring has still left its window.
        if self.session.is_live() || directory::has_window_files(self.session.output(), window) {
            Ok(())
        } else {
            Err(self.explain_absence())
        }
    }

    fn has_any_answer(&self, sequence: u32) -> bool {
        self.session.members.iter().any(|member| member.is_serving() && member.slot.has_carried_out(sequence))
    }

    fn notify(&self, notice: &str) {
        if let Some(handler) = self.notice_handler {
            handler(notice);
        }
    }

    fn failures_in(&self, window: WindowNumber) -> Vec<String> {
        self.session
            .members
            .iter()
            .filter_map(|member| member.slot.failure_in(window))
            .map(Into::into)
            .collect()
    }

    /// Gives a command, on the board's replacement if the board has been removed, and reports notices.
    fn issue(&mut self, command: impl Fn(&Board<Shm>) -> Result<Issued>) -> Result<Issued> {
        let outcome = match command(&self.session.board) {
            Err(Error::Gone) if self.reopen() => command(&self.session.board),
            outcome => outcome,
        };
        let issued = outcome.map_err(|error| match error {
            Error::Gone | Error::Exiting => self.explain_absence(),
            other => other,
        })?;
        self.session.wanted = issued.wanted.clone();
        self.before = issued.before.clone();
        // A window that was called off before its instant was never more than armed, and has nothing to show.
        if let Some(order) = &mut self.before.order
            && issued.wanted.why_abandoned(order.id).is_some()
        {
            order.begins = Begins::Armed { until_ns: None };
        }
        if let Some(handler) = self.notice_handler {
            if let Some(notice) = &issued.wanted.notice {
                handler(&format!("earlier, {notice}"));
                // If this fails, the next controller shows the notice again.
                let _ = self.session.board.dismiss_notice();
            }
            for message in self.session.describe_lost_agents() {
                handler(&message);
            }
        }
        Ok(issued)
    }

    /// Opens the board that a live agent puts in the place of a removed one. Returns whether it could.
    fn reopen(&mut self) -> bool {
        let began = Instant::now();
        loop {
            if let Ok(session) = Session::read(&self.session.segment) {
                self.session = session;
                return true;
            }
            let has_live_agent = self.session.board.count_live_members().is_ok_and(|count| count > 0);
            if !has_live_agent || began.elapsed() > self.timeout {
                return false;
            }
            self.session.board.wake_agents();
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Brings `self.session` up to date, and returns the header from just before.
    fn read_board(&mut self) -> Result<Header> {
        if self.session.board.is_unlinked() {
            self.reopen();
        }
        let board = &self.session.board;
        let header = board.header()?;
        // The slots are read first, because an agent that calls an order off does so before it answers.
        (self.session.members, self.session.wanted) = (board.members()?, board.wanted()?);
        Ok(header)
    }

    /// Waits until every agent has carried out the state `sequence`, or fails with [`Error::Silent`].
    fn wait_for_answers(&mut self, sequence: u32) -> Result<()> {
        let began = Instant::now();
        let serving = self.session.members.iter().filter(|member| member.is_serving());
        let asked: Vec<_> = serving.map(|member| member.slot.process).collect();
        // A killed process drops its claim just before it ends, so a lost agent is waited for too. It then
        // either turns out to be dead, or is reported.
        let is_awaited = |member: &&Member| {
            let was_lost = member.presence == Presence::Lost && asked.contains(&member.slot.process);
            !member.slot.has_carried_out(sequence) && (member.is_serving() || was_lost)
        };
        loop {
            let header = self.read_board()?;
            let awaited: Vec<&Member> = self.session.members.iter().filter(is_awaited).collect();
            if awaited.is_empty() {
                return Ok(());
            }
            let slots: Vec<usize> = awaited.iter().map(|member| member.index).collect();
            let may_answer = slots.iter().any(|index| !self.timed_out_slots.contains(index));
            match self.timeout.checked_sub(began.elapsed()) {
                Some(left) if may_answer => {
                    self.wait_for_slots(slots, sequence, header, left.min(ANSWER_POLL_INTERVAL))?;
                }
                _ => {
                    let error = silence::explain(&self.session, &awaited, asked.len(), self.timeout);
                    self.timed_out_slots = slots;
                    return Err(error);
                }
            }
        }
    }

    /// Waits until `slots` have answered. It reads about one slot for each answer, because reading all of
    /// them each time would take longer than hundreds of agents take to answer.
    fn wait_for_slots(
        &self,
        mut slots: Vec<usize>,
        sequence: u32,
        mut header: Header,
        timeout: Duration,
    ) -> Result<()> {
        let (board, began) = (&self.session.board, Instant::now());
        while !slots.is_empty()
            && let Some(left) = timeout.checked_sub(began.elapsed())
        {
            board.wait_for_answer(&header, left);
            let Ok(latest) = board.header() else { break };
            header = latest;
            while let Some(index) = slots.last()
                && board.slot(*index)?.is_none_or(|slot| slot.has_carried_out(sequence))
            {
                slots.pop();
            }
        }
        Ok(())
    }

    fn explain_absence(&self) -> Error {
        Session::explain_absence(self.session.name(), &self.session.segment)
    }
}
