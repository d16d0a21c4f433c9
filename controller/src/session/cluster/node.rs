//! The hidden `node` verb: the controller's helper on one node, for as long as one command lasts.

use std::cell::RefCell;
use std::io::BufRead;

use anyhow::{Context, Result, bail};
use perftap_common::control::{Begins, Client, Member, Request, Session, Started};
use perftap_common::recording::frame::ClockOffset;
use perftap_common::recording::numbering::{self, Agreed};
use perftap_common::{clock, process};

use super::message::{Answer, Ask, Preparation, Question, Reply, Target, VERSION};
use crate::cli::arguments::Which;
use crate::load;
use crate::session::find;
use crate::session::status::View;
use crate::support::console;
use crate::support::failure::Outcome;

/// If we are killed too, the agents call off what we have armed after this many time-outs.
const HOLD_TIMEOUTS: u32 = 6;

thread_local! {
    static NOTICES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

#[derive(Default)]
struct Node {
    name: String,
    client: Option<Client>,
    command_id: u64,
    ahead_ns: i64,
    prepared: Option<Started>,
    is_confirmed: bool,
}

pub fn serve() -> Outcome {
    let mut node = Node {
        name: std::env::var("SLURMD_NODENAME").unwrap_or_else(|_| process::host()),
        ..Node::default()
    };
    for line in std::io::stdin().lock().lines().map_while(Result::ok) {
        let fields: serde_json::Value = serde_json::from_str(&line).unwrap_or_default();
        let outcome = match serde_json::from_str::<Question>(&line) {
            Ok(question) if question.version == VERSION => node.answer(question.ask),
            _ => Err(anyhow::anyhow!(
                "it has perftap {VERSION}, and the controller {}; install the same on both",
                fields["version"]
            )),
        };
        let serial = fields["serial"].as_u64().unwrap_or(0);
        let answer = Answer {
            node: node.name.clone(),
            serial,
            notices: NOTICES.take(),
            outcome: outcome.map_err(Into::into),
        };
        console::emit_text(&(serde_json::to_string(&answer)? + "\n"))?;
    }
    // The controller has gone between the two phases of a start.
    if !node.is_confirmed {
        node.abort()?;
    }
    Ok(0)
}

impl Node {
    fn answer(&mut self, ask: Ask) -> Result<Reply> {
        let mut reply = Reply::default();
        let trouble = match ask {
            Ask::Time => return Ok(Reply { unix_ns: clock::unix_ns(), ..reply }),
            Ask::List => {
                return Ok(Reply { views: Session::all_live().iter().map(View::of).collect(), ..reply });
            }
            Ask::Clean => return Ok(Reply { removed: find::clean(), ..reply }),
            Ask::Name(windows) => {
                return load::name_own_share(self.client()?.session.output(), &windows).map(|()| reply);
            }
            Ask::Open(target) => Ok(self.open(&target)?),
            Ask::Look => Ok(self.client()?.refresh()?),
            Ask::Prepare(preparation) => Ok(self.prepare(&preparation)?),
            Ask::Go(unix_ns) => Ok(self.go(unix_ns)?),
            Ask::Keep => {
                self.is_confirmed = true;
                Ok(())
            }
            Ask::Abort => Ok(self.abort()?),
            Ask::Stop(is_own) => {
                let only = self.prepared.as_ref().and_then(Started::order_id).filter(|_| is_own);
                self.close(|client| client.stop(only).map(drop))?
            }
            Ask::Exit => self.close(Client::exit)?,
            Ask::Snapshot(label, window) => {
                let agreed = Agreed { window, command_id: Some(self.command_id) };
                let client = self.client()?;
                let (window, answers) = client.snapshot(label.as_deref(), Some(agreed))?;
                answers.and_then(|()| client.check_whole(window)).map_err(Into::into)
            }
        };
        let session = &self.client()?.session;
        (reply.views, reply.next_window) = (vec![View::of(session)], next_window(session));
        Ok(Reply { trouble: trouble.err().map(Into::into), ..reply })
    }

    fn client(&mut self) -> Result<&mut Client> {
        self.client.as_mut().context("it has no session")
    }

    fn open(&mut self, target: &Target) -> Result<()> {
        let which = Which::of(
            target.session.as_deref().map(str::parse).transpose()?,
            target.segment.as_deref().map(str::parse).transpose()?,
        );
        let of_job = || {
            let mark = format!("SLURM_JOB_ID={}", target.job.as_ref()?);
            let is_marked = |member: &Member| {
                process::variables(&process::environ(member.slot.process.pid))
                    .any(|entry| entry == mark.as_bytes())
            };
            let mut sessions = Session::all_live();
            sessions.retain(|session| session.members.iter().any(is_marked));
            <[Session; 1]>::try_from(sessions).ok().map(|[only]| only)
        };
        let session = match find::find(&which, std::time::Duration::ZERO).ok().or_else(of_job) {
            Some(session) => session,
            None => find::find(&which, target.grace)?,
        };
        self.command_id = target.command_id;
        self.client = Some(
            Client::new(session, target.timeout)
                .telling(|notice| NOTICES.with_borrow_mut(|all| all.push(notice.into()))),
        );
        Ok(())
    }

    fn prepare(&mut self, preparation: &Preparation) -> Result<()> {
        let Preparation { what, when, window, is_partial, is_arming, is_armed, clocks } = preparation;
        let command_id = (!is_armed || when.is_pending()).then_some(self.command_id);
        let own = clocks
            .iter()
            .find(|(name, _)| *name == self.name)
            .or(clocks.first().filter(|_| clocks.len() == 1));
        // The controller has given up on this node, which hears it only because the link is shared.
        let clock: ClockOffset = own.context("it answered too late to take part")?.1;
        self.ahead_ns = clock.ahead_ns;
        let client = self.client()?;
        let defaults = &client.session.wanted.session.defaults;
        let until_ns = (!is_arming)
            .then(|| clock::monotonic_ns() + clock::nanos(client.timeout.saturating_mul(HOLD_TIMEOUTS)));
        let request = Request {
            begins: Some(Begins::Held { until_ns }),
            is_partial: *is_partial,
            agreed: Some(Agreed { window: *window, command_id }),
            clock: Some(clock),
            ..when.request(defaults, what.changes(defaults)?, clock.ahead_ns)?
        };
        self.prepared = Some(client.start(&request)?.if_new()?);
        Ok(())
    }

    fn go(&mut self, unix_ns: u64) -> Result<()> {
        let (Some(client), Some(started)) = (&mut self.client, &self.prepared) else {
            bail!("it has prepared no window")
        };
        client.release(started, clock::monotonic_at(unix_ns.saturating_add_signed(self.ahead_ns)))?;
        self.is_confirmed = true;
        Ok(())
    }

    fn abort(&mut self) -> Result<()> {
        let Some((client, started)) = self.client.as_mut().zip(self.prepared.take()) else { return Ok(()) };
        Ok(client.abandon(&started, "another node could not take part")?)
    }

    /// The inner result is what has gone wrong with some agents, though the others have obeyed.
    fn close(
        &mut self,
        command: impl FnOnce(&mut Client) -> perftap_common::control::Result<()>,
    ) -> Result<Result<()>> {
        let client = self.client()?;
        let open = client.session.wanted.begun().map(|order| order.window);
        let outcome = command(client).and_then(|()| {
            open.map_or(Ok(()), |window| client.check_ranks().and(client.check_whole(window)))
        });
        Ok(outcome.map_err(Into::into))
    }
}

/// An armed window keeps its number.
fn next_window(session: &Session) -> u32 {
    let on_disk = numbering::highest(session.output()).unwrap_or_default();
    let armed = session.wanted.armed().map(|order| order.window.0);
    armed.unwrap_or_else(|| {
        on_disk.max(session.wanted.last_window).map_or(0, |window| window.0).saturating_add(1)
    })
}
