//! The helper that carries out the controller's commands on one node, as the hidden verb `perftap node`.

use std::cell::RefCell;
use std::io::BufRead;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::sys::wait::wait;
use perftap_common::control::{self, Begins, Client, Member, Session, StartRequest, Started};
use perftap_common::recording::WindowNumber;
use perftap_common::recording::frame::ClockOffset;
use perftap_common::recording::numbering::{self, AgreedNumber};
use perftap_common::{clock, process};

use super::fragments;
use super::message::{
    Attachment, NodeCommand, NodeReply, NodeRequest, NodeResponse, Preparation, SessionQuery, VERSION,
};
use crate::load;
use crate::session::find::{self, SessionSelector};
use crate::session::job_processes::is_of_job;
use crate::session::{dump, status};
use crate::support::console;

/// The agents cancel a prepared window after this many times the verb's timeout, in case the helper has
/// been killed together with the controller.
const PREPARED_TIMEOUT_FACTOR: u32 = 6;

/// This must be shorter than what the controller allows a helper beyond the verb's timeout.
const EARLIER_SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(1);
const EARLIER_SNAPSHOT_POLL_INTERVAL: Duration = Duration::from_millis(5);

thread_local! {
    /// The client's notices since the last response. Its callback is a plain function, which has no state.
    static NOTICES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

/// Starts the agents that an [`Attachment`] asks for, as descendants of this process, and returns their
/// session. A higher layer provides this function, since that one starts agents.
pub type Attach = fn(&Attachment) -> Result<Option<Session>>;

/// Answers requests from standard input until that ends.
pub fn serve(attach: Attach) -> Result<()> {
    let node = std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| process::host());
    let mut helper = Helper { node, ..Helper::default() };
    for line in std::io::stdin().lock().lines().map_while(Result::ok) {
        let response = helper.respond(&line, attach);
        let mut output = serde_json::to_vec(&response)?;
        if helper.sends_fragments {
            output = fragments::split(&helper.node, &output);
        } else {
            output.push(b'\n');
        }
        console::emit(|out| out.write_all(&output))?;
    }
    // The controller may have died between the two phases of a start.
    if !helper.is_committed {
        helper.abort()?;
    }
    // Slurm would kill any agents that this helper has started if its step ended before them.
    while let Ok(_) | Err(Errno::EINTR) = wait() {}
    Ok(())
}

#[derive(Default)]
struct Helper {
    /// The name of this node.
    node: String,
    /// Whether the controller has said that it can join fragments.
    sends_fragments: bool,
    /// The session, once `Open` has found it.
    client: Option<Client>,
    /// See [`SessionQuery::command_id`].
    command_id: u64,
    /// How far this node's clock is ahead of the controller's.
    clock_ahead_ns: i64,
    /// The result of the first phase of a start.
    prepared: Option<Started>,
    /// Whether the second phase has followed.
    is_committed: bool,
}

impl Helper {
    fn respond(&mut self, line: &str, attach: Attach) -> NodeResponse {
        // The request of another version may not parse, but still has these two fields.
        let fields: serde_json::Value = serde_json::from_str(line).unwrap_or_default();
        let outcome = match serde_json::from_str::<NodeRequest>(line) {
            Ok(request) if request.version == VERSION => {
                self.sends_fragments = request.accepts_fragments;
                self.execute(request.command, attach)
            }
            _ => Err(anyhow!(
                "it has perftap {VERSION}, and the controller {}; install the same on both",
                fields["version"]
            )),
        };
        NodeResponse {
            node: self.node.clone(),
            serial: fields["serial"].as_u64().unwrap_or(0),
            notices: NOTICES.take(),
            outcome: outcome.map_err(Into::into),
        }
    }

    fn execute(&mut self, command: NodeCommand, attach: Attach) -> Result<NodeReply> {
        let empty = NodeReply::default();
        let (mut fault, mut saved_window) = (None, None);
        match command {
            NodeCommand::ReadClock => return Ok(NodeReply { unix_ns: clock::unix_ns(), ..empty }),
            NodeCommand::List => {
                let statuses = Session::all_live().iter().map(status::with_agents).collect();
                return Ok(NodeReply { statuses, ..empty });
            }
            NodeCommand::Clean => return Ok(NodeReply { removed: find::remove_dead_sessions(), ..empty }),
            NodeCommand::StoreSymbols(windows) => {
                load::store_local_symbols(self.client()?.session.output(), &windows)?;
                return Ok(empty);
            }
            NodeCommand::Attach(attachment) => {
                let statuses = attach(&attachment)?.iter().map(status::with_agents).collect();
                return Ok(NodeReply { statuses, ..empty });
            }
            NodeCommand::Dump(query) => {
                let dump = match &query.job {
                    Some(job_id) => dump::of_slurm_job(job_id, query.timeout),
                    None => dump::of_session(&find_session(&query)?, query.timeout),
                };
                return Ok(NodeReply { dump: Some(dump), ..empty });
            }
            NodeCommand::Open(query) => self.open(&query)?,
            NodeCommand::Refresh => self.client()?.refresh()?,
            NodeCommand::Prepare(preparation) => self.prepare(&preparation)?,
            NodeCommand::BeginAt(unix_ns) => self.begin_at(unix_ns)?,
            NodeCommand::Commit => self.is_committed = true,
            NodeCommand::Abort => self.abort()?,
            NodeCommand::Stop(only_prepared) => {
                let prepared = self.prepared.take_if(|_| only_prepared);
                let stop = |client: &mut Client| match &prepared {
                    Some(started) => client.stop_started(started),
                    None => client.stop(None).map(drop),
                };
                fault = close_window(self.client()?, stop).err();
            }
            NodeCommand::Exit => fault = close_window(self.client()?, Client::exit).err(),
            NodeCommand::Snapshot(label, window) => {
                let agreed = AgreedNumber { window, command_id: Some(self.command_id) };
                let client = self.client()?;
                wait_for_earlier_snapshot(client);
                let (window, answers) = client.snapshot(label.as_deref(), Some(agreed))?;
                saved_window = Some(window);
                fault = answers.and_then(|()| client.check_whole(window)).err();
            }
        }
        let session = &self.client()?.session;
        Ok(NodeReply {
            statuses: vec![status::with_agents(session)],
            next_window: next_window(session).0,
            saved_window,
            fault: fault.map(|fault| anyhow::Error::from(fault).into()),
            ..empty
        })
    }

    fn client(&mut self) -> Result<&mut Client> {
        self.client.as_mut().context("it has no session")
    }

    fn open(&mut self, query: &SessionQuery) -> Result<()> {
        let session = find_session(query)?;
        let keep_notice = |notice: &str| NOTICES.with_borrow_mut(|notices| notices.push(notice.into()));
        self.command_id = query.command_id;
        self.client = Some(Client::new(session, query.timeout).with_notice_handler(keep_notice));
        Ok(())
    }

    fn prepare(&mut self, preparation: &Preparation) -> Result<()> {
        let Preparation { measure, schedule, window, is_partial, is_arming, is_armed, clocks } = preparation;
        // The directory of an armed window was reserved by an earlier verb, under that verb's id.
        let command_id = (!is_armed || schedule.is_deferred()).then_some(self.command_id);
        // A node has no offset if the controller has given up on it. It gets this command only because
        // its link is shared.
        let clock = self.own_offset(clocks).context("it answered too late to take part")?;
        self.clock_ahead_ns = clock.ahead_ns;
        let client = self.client()?;
        let defaults = &client.session.wanted.session.defaults;
        let prepared_timeout = client.timeout.saturating_mul(PREPARED_TIMEOUT_FACTOR);
        let until_ns = (!is_arming).then(|| clock::monotonic_ns() + clock::nanos(prepared_timeout));
        let request = StartRequest {
            begins: Some(Begins::Armed { until_ns }),
            is_partial: *is_partial,
            agreed: Some(AgreedNumber { window: *window, command_id }),
            clock: Some(clock),
            ..schedule.request(defaults, measure.changes(defaults)?, clock.ahead_ns)?
        };
        self.prepared = Some(client.start(&request)?.require_new()?);
        Ok(())
    }

    fn own_offset(&self, clocks: &[(String, ClockOffset)]) -> Option<ClockOffset> {
        match clocks {
            [(_, only)] => Some(*only),
            _ => clocks.iter().find(|(node, _)| *node == self.node).map(|(_, offset)| *offset),
        }
    }

    fn begin_at(&mut self, unix_ns: u64) -> Result<()> {
        let (Some(client), Some(started)) = (&mut self.client, &self.prepared) else {
            bail!("it has prepared no window")
        };
        client.release(started, clock::monotonic_at(unix_ns.saturating_add_signed(self.clock_ahead_ns)))?;
        self.is_committed = true;
        Ok(())
    }

    fn abort(&mut self) -> Result<()> {
        if let (Some(client), Some(started)) = (&mut self.client, self.prepared.take()) {
            client.abandon(&started, "another node could not take part")?;
        }
        Ok(())
    }
}

fn find_session(query: &SessionQuery) -> Result<Session> {
    let selector = SessionSelector::parse(query.session.as_deref(), query.segment.as_deref())?;
    let found = selector.find(Duration::ZERO).ok().or_else(|| find_session_of_job(query.job.as_ref()?));
    match found {
        Some(session) => Ok(session),
        None => selector.find(query.find_timeout),
    }
}

/// Returns the live session that has a process of the Slurm job `job_id`, if there is exactly one.
fn find_session_of_job(job_id: &str) -> Option<Session> {
    let is_in_job = |member: &Member| is_of_job(&process::environ(member.slot.process.pid), job_id);
    let mut sessions = Session::all_live();
    sessions.retain(|session| session.members.iter().any(is_in_job));
    if sessions.len() == 1 { sessions.pop() } else { None }
}

/// Gives the agents time to save a snapshot that a trigger has just ordered, since the next one replaces it
/// on the board.
fn wait_for_earlier_snapshot(client: &mut Client) {
    let began = Instant::now();
    while client.refresh().is_ok() && began.elapsed() < EARLIER_SNAPSHOT_TIMEOUT {
        let Session { wanted, members, .. } = &client.session;
        let is_behind =
            |member: &Member| member.is_serving() && !member.slot.has_carried_out(wanted.sequence);
        if wanted.snapshot.is_none() || !members.iter().any(is_behind) {
            return;
        }
        std::thread::sleep(EARLIER_SNAPSHOT_POLL_INTERVAL);
    }
}

/// Issues a command that closes the open window, and checks that every rank has written all of it.
fn close_window(
    client: &mut Client,
    command: impl FnOnce(&mut Client) -> control::Result<()>,
) -> control::Result<()> {
    let open_window = client.session.wanted.begun_order().map(|order| order.window);
    command(client)?;
    // The window goes on if the command has only ended the flight recorder beside it.
    let is_closed = |window: &WindowNumber| {
        client.session.wanted.order.as_ref().is_none_or(|order| order.window != *window)
    };
    if let Some(window) = open_window.filter(is_closed) {
        client.check_ranks()?;
        client.check_whole(window)?;
    }
    Ok(())
}

/// Returns the number that the session's next window would have. An armed window keeps its number.
fn next_window(session: &Session) -> WindowNumber {
    if let Some(armed) = session.wanted.armed_order() {
        return armed.window;
    }
    let on_disk = numbering::highest(session.output()).unwrap_or_default();
    let highest = on_disk.max(session.wanted.last_window).map_or(0, |window| window.0);
    WindowNumber(highest.saturating_add(1))
}
