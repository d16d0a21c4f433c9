//! The control verbs, across the nodes of `--job` or `--hosts`.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use perftap_common::clock;
use perftap_common::recording::{WindowNumber, directory};

use super::{control, report};
use crate::cli::arguments::{Control, Start, Which};
use crate::load;
use crate::session::cluster::message::{Ask, Preparation, Refusal, Target};
use crate::session::cluster::slurm::Job;
use crate::session::cluster::{Cluster, Replies};
use crate::session::find;
use crate::session::status::View;
use crate::support::console;
use crate::support::failure::{self, Failure, Outcome};

/// Beyond the round trips: for each node to tell its agents, and for them to get set.
const LEAD_NS: u64 = 50_000_000;

/// The first window of a schedule also has to be prepared in time.
const SCHEDULE_LEAD_NS: u64 = 250_000_000;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const NAMING_TIMEOUT: Duration = Duration::from_secs(300);

/// A session on several nodes.
pub struct Spread {
    cluster: Cluster,
    /// All nodes' as one, as of their last replies.
    pub view: View,
    next_window: WindowNumber,
    armed_window: Option<WindowNumber>,
    /// What has gone wrong on nodes that still take part.
    troubles: BTreeMap<String, Refusal>,
    busy_nodes: Vec<String>,
}

/// The most telling status, and each reason once with the nodes that have it.
pub fn failure_of<'a>(
    lead: &str,
    refusals: impl Iterator<Item = (&'a String, &'a Refusal)>,
) -> Option<Failure> {
    let mut by_reason: BTreeMap<(u8, &str), Vec<&str>> = BTreeMap::new();
    refusals
        .for_each(|(node, refusal)| by_reason.entry((refusal.status, &refusal.why)).or_default().push(node));
    let statuses = [failure::USAGE, failure::NO_ANSWER, 1];
    let status = statuses
        .into_iter()
        .find(|status| by_reason.keys().any(|key| key.0 == *status))
        .or(Some(by_reason.keys().next()?.0))?;
    let reason = |((_, why), nodes): (&(u8, &str), &Vec<&str>)| {
        let more =
            nodes.len().checked_sub(8).filter(|more| *more > 0).map(|more| format!(" and {more} more"));
        format!(
            "{}{}: {}",
            nodes[..nodes.len().min(8)].join(","),
            more.unwrap_or_default(),
            why.trim_start_matches(NO_WINDOW)
        )
    };
    Some(Failure::OnNodes(
        status,
        format!("{lead}{}", by_reason.iter().take(16).map(reason).collect::<Vec<_>>().join(". ")),
    ))
}

const NO_WINDOW: &str = "no window was opened: ";

impl Spread {
    /// Fails only if no node has the session.
    pub fn open(mut cluster: Cluster, which: &Which, grace: Duration) -> Result<Self> {
        let job = cluster.job.as_ref().map(|job| job.id.clone());
        let variables = find::variables_in_job(which, job.clone().or_else(find::own_job));
        let target = Target {
            session: variables.session()?.map(|name| name.to_string()),
            segment: variables.named_segment().map(|segment| segment.to_string_lossy().into()),
            job: job.filter(|_| which.session.is_none()),
            timeout: cluster.timeout,
            grace: grace.min(cluster.timeout),
            command_id: clock::unix_ns() ^ (u64::from(std::process::id()) << 32),
        };
        let replies = cluster.ask(|_| Ask::Open(target.clone()));
        if let Some(failure) = failure_of("", cluster.absent.iter()).filter(|_| replies.is_empty()) {
            return Err(failure.into());
        }
        let mut spread = Self {
            cluster,
            view: View::default(),
            next_window: WindowNumber(1),
            armed_window: None,
            troubles: BTreeMap::new(),
            busy_nodes: Vec::new(),
        };
        spread.take_in(replies);
        // An allocation may have nodes that the job's ranks do not use.
        if spread
            .view
            .ranks_expected
            .map_or(spread.cluster.job.is_some(), |expected| spread.view.ranks() >= expected as usize)
        {
            spread.cluster.excuse(|refusal| refusal.status == failure::NO_SESSION);
        }
        // The session is there, so a node that lacks it is one that does not answer for it.
        let lacking =
            spread.cluster.absent.values_mut().filter(|refusal| refusal.status == failure::NO_SESSION);
        lacking.for_each(|refusal| refusal.status = failure::NO_ANSWER);
        Ok(spread)
    }

    fn ask(&mut self, ask: impl Fn(&[String]) -> Ask) {
        let replies = self.cluster.ask(ask);
        self.take_in(replies);
    }

    fn take_in(&mut self, replies: Replies) {
        let mut views = Vec::new();
        self.busy_nodes.clear();
        for (node, (reply, _)) in replies {
            self.next_window = self.next_window.max(WindowNumber(reply.next_window));
            if reply.views.iter().any(|view| view.armed) {
                self.armed_window = self.armed_window.max(Some(WindowNumber(reply.next_window)));
            }
            self.troubles.extend(reply.trouble.map(|trouble| (node.clone(), trouble)));
            self.busy_nodes.extend(
                reply
                    .views
                    .iter()
                    .any(|view| view.window.is_some() || view.pending.is_some())
                    .then_some(node),
            );
            views.extend(reply.views);
        }
        self.view = View::join(views).unwrap_or_else(|| std::mem::take(&mut self.view));
    }

    pub fn failure(&self, lead: &str) -> Option<Failure> {
        failure_of(lead, self.cluster.absent.iter().chain(&self.troubles))
    }

    /// Unless `is_partial`, or nobody is left, rolls back if any node has dropped out.
    fn hold_together(&mut self, is_partial: bool) -> Result<()> {
        let Some(failure) = self.failure(NO_WINDOW) else { return Ok(()) };
        if is_partial && self.cluster.has_nodes() && !matches!(failure, Failure::OnNodes(failure::USAGE, _)) {
            self.failure("going on without ").iter().for_each(|without| console::tell(&without.to_string()));
            self.cluster.excuse(|_| true);
            return Ok(());
        }
        self.cluster.ask(|_| Ask::Abort);
        Err(failure.into())
    }

    /// Prepares everywhere, and then goes at one instant. Returns false if that had been done already.
    fn begin(&mut self, start: &Start, is_arming: bool) -> Result<bool> {
        let (is_pending, is_partial) = (start.when.is_pending(), start.control.partial);
        let what = start.what.portable()?;
        self.hold_together(is_partial)?;
        if if is_pending { self.view.pending.is_some() } else { self.view.window.is_some() } {
            if self.busy_nodes.len() < self.cluster.nodes_left() {
                anyhow::bail!(
                    "only {} is measuring or waiting; close that with `perftap stop` first",
                    self.busy_nodes.join(",")
                );
            }
            return Ok(false);
        }
        let (clocks, round_trip_ns) = self.cluster.compare_clocks();
        let lead_ns = LEAD_NS + 4 * round_trip_ns;
        let when = start.when.pinned(clock::unix_ns() + lead_ns + SCHEDULE_LEAD_NS);
        // An armed node offers its armed number, which is the agreed one unless another node is further on.
        let is_armed = self.armed_window == Some(self.next_window);
        let preparation = Preparation {
            what,
            when,
            window: self.next_window,
            is_partial,
            is_arming,
            is_armed,
            clocks: Vec::new(),
        };
        self.ask(|nodes| {
            let clocks =
                clocks.iter().filter(|(node, _)| nodes.len() > 1 || *node == nodes[0]).cloned().collect();
            Ask::Prepare(Box::new(Preparation { clocks, ..preparation.clone() }))
        });
        self.hold_together(is_partial)?;
        let at_ns = clock::unix_ns() + lead_ns;
        self.ask(|_| if is_pending || is_arming { Ask::Keep } else { Ask::Go(at_ns) });
        self.hold_together(is_partial).map(|()| true)
    }

    pub fn start(mut self, start: &Start, is_arming: bool) -> Outcome {
        let is_new = self.begin(start, is_arming)?;
        control::announce(&self.view, start, is_new).map(|()| 0)
    }

    pub fn record(mut self, start: &Start, is_cancelled: impl Fn() -> bool) -> Outcome {
        let mut first = self.next_window.0;
        if !self.begin(start, false)? {
            anyhow::bail!("a window is open or pending already; close it with `perftap stop` first");
        }
        // Another run in the same directory may have taken the agreed number meanwhile.
        if let Some(opened) = self.view.last_window.filter(|_| !start.when.is_pending()) {
            first = opened.0;
        }
        let length = start.when.duration.filter(|_| !start.when.is_pending()).unwrap_or(Duration::MAX);
        let (began, mut looked) = (Instant::now(), Instant::now());
        while !self.busy_nodes.is_empty() && began.elapsed() < length && !is_cancelled() {
            std::thread::sleep(Duration::from_millis(20).min(length.saturating_sub(began.elapsed())));
            if looked.elapsed() > LOOK_EVERY {
                self.ask(|_| Ask::Look);
                looked = Instant::now();
            }
        }
        self.ask(|_| Ask::Stop(true));
        let last = self.view.last_window.map_or(0, |last| last.0);
        self.conclude((first..=last).map(WindowNumber).collect(), &start.control)
    }

    pub fn stop(mut self, control: &Control) -> Outcome {
        let before = self.view.clone();
        self.ask(|_| Ask::Stop(false));
        let window = control::tell_what_stopped(&before);
        self.conclude(Vec::from_iter(window), control)
    }

    pub fn exit(mut self, control: &Control) -> Outcome {
        let open = self.view.window.as_ref().map(|window| window.index);
        self.ask(|_| Ask::Exit);
        console::tell(&format!("session {} has ended; its job goes on", self.view.session));
        self.conclude(Vec::from_iter(open), control)
    }

    pub fn snapshot(mut self, label: Option<&str>, control: &Control) -> Outcome {
        let window = self.next_window;
        self.ask(|_| Ask::Snapshot(label.map(Into::into), window));
        let saved = self.view.last_window.filter(|_| self.cluster.has_nodes());
        self.conclude(Vec::from_iter(saved), control)
    }

    /// Prints what there is of the windows, and then fails if any node has.
    fn conclude(mut self, mut windows: Vec<WindowNumber>, control: &Control) -> Outcome {
        // Nodes fall silent when their job is cancelled, and then that is the news.
        let job = self.cluster.job.as_ref().filter(|_| !self.cluster.absent.is_empty());
        let ended = job
            .and_then(|job| Job::find(&job.id).err())
            .filter(|error| failure::status(error) == failure::NO_SESSION);
        let failure = ended.or_else(|| self.failure("").map(Into::into));
        self.cluster.ask_within(NAMING_TIMEOUT, |_| Ask::Name(windows.clone()));
        let output = Path::new(&self.view.output);
        // One that was stopped before its instant is no more.
        windows.retain(|window| Some(*window) <= self.view.last_window || failure.is_some());
        let was_wanted = !windows.is_empty();
        windows.retain(|window| directory::has_parts(output, *window));
        let loaded = load::load(output, &windows, &Default::default())?;
        if was_wanted && loaded.last().is_none_or(|window| window.hosts < self.view.hosts()) {
            console::tell(&format!(
                "some nodes have recorded in a {} of their own; copy those into one directory, and give that to `perftap report`",
                output.display()
            ));
        }
        report::print(&self.view.session, &loaded, control.format)?;
        match failure {
            Some(silence)
                if control.partial
                    && failure::status(&silence) == failure::NO_ANSWER
                    && self.cluster.has_nodes() =>
            {
                console::tell(&silence.to_string());
                Ok(0)
            }
            failure => failure.map_or(Ok(0), Err),
        }
    }
}
