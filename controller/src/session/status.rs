//! What a live session is doing, as `status` shows it and as nodes tell it to the controller.

use std::collections::BTreeSet;

use perftap_common::clock;
use perftap_common::control::{Activity, Member, Order, Schedule, Session, Trigger, Wanted};
use perftap_common::process::{self, Stat};
use perftap_common::recording::WindowNumber;
use serde::{Deserialize, Serialize};

use crate::output::json::SCHEMA;
use crate::support::units::{plural, time};

/// A session on one node or on several, as `status --json` has it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct View {
    schema: u32,
    pub session: String,
    pub segment: String,
    pub output: String,
    pub window: Option<OpenWindow>,
    pub armed: bool,
    pub pending: Option<Pending>,
    pub last_window: Option<WindowNumber>,
    pub ranks_expected: Option<u32>,
    pub agents: Vec<Agent>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OpenWindow {
    pub index: WindowNumber,
    pub label: Option<String>,
    elapsed_ns: u64,
    duration_ns: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Pending {
    pub description: String,
    label: Option<String>,
    next_unix_ns: Option<u64>,
    fired: u32,
    count: Option<u32>,
    last_ns: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Agent {
    pub host: String,
    pub pid: u32,
    pub rank: Option<u32>,
    pub state: String,
    pub command: Option<String>,
    pub outside: bool,
}

impl View {
    pub fn of(session: &Session) -> Self {
        let (host, serving) =
            (process::host(), || session.members.iter().filter(|member| member.is_serving()));
        let stat = |member: &Member| {
            let process = member.slot.shown_process();
            Stat::read(process.pid).filter(|stat| stat.id == process)
        };
        let mut stopped = Vec::new();
        let agent = |member: &Member| {
            let (slot, stat) = (&member.slot, stat(member));
            stopped.extend(
                stat.iter().filter(|stat| stat.is_stopped()).map(|_| format!("{} is stopped", slot.who())),
            );
            let state = match slot.activity {
                Activity::Measuring => "measuring",
                Activity::Armed => "armed",
                Activity::Waiting => "waiting",
                Activity::Idle | Activity::Leaving => "idle",
            };
            let (rank, command) = (slot.rank.map(|rank| rank.number), stat.map(|stat| stat.name));
            Agent {
                host: host.clone(),
                pid: slot.shown_process().pid.0,
                rank,
                state: state.into(),
                command,
                outside: slot.outside,
            }
        };
        let mut agents: Vec<Agent> = serving().map(agent).collect();
        agents.sort_by_key(|agent| agent.rank);
        let failures = serving().filter_map(|member| {
            let (window, why) = member.slot.failure.as_ref()?;
            Some(format!("pid {}, window {window}: {why}", member.slot.shown_process().pid))
        });
        let unforwarded = serving().filter_map(|member| member.slot.unforwarded.clone());
        let notices = session.wanted.notice.iter().cloned().chain(failures).chain(unforwarded);
        Self {
            ranks_expected: serving().filter_map(|member| member.slot.rank?.of).max(),
            agents,
            warnings: notices.chain(session.losses()).chain(session.killed_ranks()).chain(stopped).collect(),
            ..Self::heading(session)
        }
    }

    /// With no agents, which takes no look at `/proc`.
    pub fn heading(session: &Session) -> Self {
        Self::of_state(session, &session.wanted)
    }

    pub fn of_state(session: &Session, wanted: &Wanted) -> Self {
        let mut view = Self {
            schema: SCHEMA,
            session: session.name().to_string(),
            segment: session.segment.to_string(),
            output: session.output().to_string_lossy().into(),
            pending: wanted.schedule.as_ref().map(Pending::of),
            last_window: wanted.last_begun(),
            ..Self::default()
        };
        view.show_order(wanted.order.as_ref());
        view
    }

    pub fn show_order(&mut self, order: Option<&Order>) {
        let window = |order: &Order| {
            let elapsed_ns = clock::monotonic_ns().saturating_sub(order.begins_ns()?);
            Some(OpenWindow {
                index: order.window,
                label: order.label.clone(),
                elapsed_ns,
                duration_ns: order.duration_ns,
            })
        };
        self.window = order.and_then(window);
        self.armed = order.is_some() && self.window.is_none();
    }

    /// `None` if there are none.
    pub fn join(views: Vec<Self>) -> Option<Self> {
        let mut joined = views.into_iter().reduce(|mut all, view| {
            all.agents.extend(view.agents);
            all.warnings.extend(view.warnings);
            Self {
                window: all.window.or(view.window),
                armed: all.armed || view.armed,
                pending: all.pending.or(view.pending),
                last_window: all.last_window.max(view.last_window),
                ranks_expected: all.ranks_expected.max(view.ranks_expected),
                ..all
            }
        })?;
        joined.agents.sort_by_key(|agent| agent.rank);
        Some(joined)
    }

    pub fn ranks(&self) -> usize {
        self.agents.iter().filter_map(|agent| agent.rank).collect::<BTreeSet<_>>().len()
    }

    pub fn hosts(&self) -> usize {
        self.agents.iter().map(|agent| &agent.host).collect::<BTreeSet<_>>().len()
    }

    /// As in `8 ranks on 2 nodes`.
    pub fn census(&self) -> String {
        let who = match (self.ranks(), self.ranks_expected) {
            (0, _) => plural(self.agents.len(), "agent", "agents"),
            (ranks, Some(expected)) if ranks < expected as usize => format!("{ranks} of {expected} ranks"),
            (ranks, _) => plural(ranks, "rank", "ranks"),
        };
        format!("{who} on {}", plural(self.hosts(), "node", "nodes"))
    }

    pub fn doing(&self) -> String {
        let Some(window) = &self.window else {
            let state = if self.armed {
                "armed"
            } else if self.pending.is_some() {
                "waiting"
            } else {
                "idle"
            };
            return self.last_window.map_or(state.into(), |last| format!("{state} after window {last}"));
        };
        let label = window.label.as_ref().map(|label| format!(" \"{label}\"")).unwrap_or_default();
        let limit = window.duration_ns.map(|limit| format!(" of {}", time(limit))).unwrap_or_default();
        format!("measuring window {}{label}, {}{limit}", window.index, time(window.elapsed_ns))
    }
}

impl Pending {
    fn of(schedule: &Schedule) -> Self {
        let (timing, can_fire) = (&schedule.timing, schedule.can_fire());
        let wait_ns =
            timing.due_ns.filter(|_| can_fire).map(|due_ns| due_ns.saturating_sub(clock::monotonic_ns()));
        let what = match (timing.last_ns, schedule.duration_ns) {
            (Some(last_ns), _) if !can_fire => {
                format!("the last {} in memory, for `perftap snapshot`", time(last_ns))
            }
            (Some(last_ns), _) => format!("the last {} in memory, to be saved", time(last_ns)),
            (None, Some(duration_ns)) => format!("a window of {}", time(duration_ns)),
            (None, None) => "a window".into(),
        };
        let trigger = timing.trigger.as_ref().filter(|_| can_fire).map(|trigger| match trigger {
            Trigger::When(condition) => format!(" when {condition}"),
            Trigger::Region { name, entries } => format!(" at entry {entries} of region {name}"),
        });
        let wait = wait_ns.map(|wait_ns| match (timing.every_ns, &trigger) {
            (Some(every_ns), _) if wait_ns == 0 => format!(" every {}, beginning now", time(every_ns)),
            (Some(every_ns), _) => format!(" every {}, the next in {}", time(every_ns), time(wait_ns)),
            (None, None) => format!(" in {}", time(wait_ns)),
            (None, Some(_)) if wait_ns > 0 => format!(", from {} on", time(wait_ns)),
            (None, Some(_)) => String::new(),
        });
        let left = match timing.count {
            Some(count @ 2..) if can_fire => {
                Some(format!(", {} to go", count.saturating_sub(schedule.fired)))
            }
            None if trigger.is_some() => Some(", each time".into()),
            _ => None,
        };
        let kept = timing.keep.map(|keep| format!(", keeping {keep}"));
        Self {
            description: [Some(what), trigger, wait, left, kept].into_iter().flatten().collect(),
            label: schedule.label.clone(),
            next_unix_ns: wait_ns.map(|wait_ns| clock::unix_ns().saturating_add(wait_ns)),
            fired: schedule.fired,
            count: timing.count,
            last_ns: timing.last_ns,
        }
    }
}
