//! Builds the status of a session on this node from its board and from `/proc`.

use perftap_common::cgroup::Cgroup;
use perftap_common::clock;
use perftap_common::control::{
    self, Activity, Schedule, ScheduleKind, Session, Slot, UnsampledThreads, WantedState, WindowOrder,
};
use perftap_common::process::{self, Stat};

use crate::output::json::SCHEMA;
use crate::output::records::Pending;
use crate::output::status::{AgentStatus, OpenWindow, SessionStatus, UnsampledStatus};
use crate::support::units::time;

/// Returns the status of `session` with its agents, which takes a read of `/proc` for each.
pub fn with_agents(session: &Session) -> SessionStatus {
    let mut status = without_agents(session, &session.wanted);
    let serving = session.members.iter().filter(|member| member.is_serving());
    let slots: Vec<&Slot> = serving.map(|member| &member.slot).collect();
    let host = process::host();
    let mut failures = Vec::new();
    let mut stopped = Vec::new();
    for slot in &slots {
        let process = slot.shown_process();
        let stat = Stat::read(process.pid).filter(|stat| stat.id == process);
        if stat.as_ref().is_some_and(Stat::is_stopped) {
            stopped.push(format!("{} is stopped", control::describe_agent(slot)));
        }
        if let Some((window, why)) = &slot.failure {
            failures.push(format!("pid {}, window {window}: {why}", process.pid));
        }
        status.agents.push(AgentStatus {
            host: host.clone(),
            pid: process.pid.0,
            rank: slot.rank.map(|rank| rank.number),
            state: state_name(slot.activity).into(),
            command: stat.map(|stat| stat.name),
            outside: slot.outside,
            cgroup: Cgroup::of_agent(slot).map(|cgroup| cgroup.to_string()),
            unsampled: slot.unsampled.clone().map(|UnsampledThreads { threads, of, why }| UnsampledStatus {
                threads,
                of_threads: of,
                why,
            }),
        });
    }
    status.agents.sort_by_key(|agent| agent.rank);
    status.ranks_expected = slots.iter().filter_map(|slot| slot.rank?.of).max();
    status.warnings.extend(session.wanted.notice.clone());
    status.warnings.extend(failures);
    status.warnings.extend(slots.iter().filter_map(|slot| slot.forward_error.clone()));
    status.warnings.extend(session.describe_lost_agents());
    status.warnings.extend(session.describe_killed_ranks());
    status.warnings.extend(stopped);
    status
}

/// Returns the warnings about agents that cannot sample. It reads nothing if all can, so that it does not delay
/// a start.
pub fn describe_unsampled(session: &Session) -> Vec<String> {
    if session.members.iter().all(|member| member.slot.unsampled.is_none()) {
        return Vec::new();
    }
    with_agents(session).describe_unsampled()
}

/// Returns the status that `session` has in the state `wanted`, with no agents and no warnings.
pub fn without_agents(session: &Session, wanted: &WantedState) -> SessionStatus {
    let mut flight_recorder = wanted.flight_recorder().map(pending_schedule);
    if let Some(recorder) = &mut flight_recorder
        && let Some(order) = wanted.window_in_way_of(ScheduleKind::FlightRecorder)
    {
        recorder.description += &format!(", once window {} has closed", order.window);
    }
    let mut status = SessionStatus {
        schema: SCHEMA,
        session: session.name().to_string(),
        segment: session.segment.to_string(),
        output: session.output().to_string_lossy().into(),
        pending: wanted.schedule(ScheduleKind::Windows).map(pending_schedule).or(flight_recorder.clone()),
        flight_recorder,
        last_window: wanted.last_begun_window(),
        ..SessionStatus::default()
    };
    set_window(&mut status, wanted.order.as_ref());
    status
}

/// Makes `status` show the window of `order`: open if it has begun, and otherwise armed.
pub fn set_window(status: &mut SessionStatus, order: Option<&WindowOrder>) {
    status.window = order.and_then(open_window);
    status.armed = order.is_some() && status.window.is_none();
}

fn open_window(order: &WindowOrder) -> Option<OpenWindow> {
    Some(OpenWindow {
        index: order.window,
        label: order.label.clone(),
        elapsed_ns: clock::monotonic_ns().saturating_sub(order.begins_ns()?),
        duration_ns: order.duration_ns,
    })
}

fn state_name(activity: Activity) -> &'static str {
    match activity {
        Activity::Measuring => "measuring",
        Activity::Armed => "armed",
        Activity::Waiting => "waiting",
        Activity::Idle | Activity::Leaving => "idle",
    }
}

fn pending_schedule(schedule: &Schedule) -> Pending {
    let timing = &schedule.timing;
    let due_ns = timing.due_ns.filter(|_| schedule.can_fire());
    let wait_ns = due_ns.map(|due_ns| due_ns.saturating_sub(clock::monotonic_ns()));
    Pending {
        description: describe_schedule(schedule, wait_ns),
        label: schedule.label.clone(),
        next_unix_ns: wait_ns.map(|wait_ns| clock::unix_ns().saturating_add(wait_ns)),
        fired: schedule.fired,
        count: timing.count,
        last_ns: timing.last_ns,
    }
}

/// Describes a schedule that is next due in `wait_ns`, as in `a window of 5 s every 10 min, keeping 3`.
fn describe_schedule(schedule: &Schedule, wait_ns: Option<u64>) -> String {
    let timing = &schedule.timing;
    let can_fire = schedule.can_fire();
    let mut text = match (timing.last_ns, schedule.duration_ns) {
        (Some(last_ns), _) if can_fire => format!("the last {} in memory, to be saved", time(last_ns)),
        (Some(last_ns), _) => format!("the last {} in memory, for `perftap snapshot`", time(last_ns)),
        (None, Some(duration_ns)) => format!("a window of {}", time(duration_ns)),
        (None, None) => "a window".into(),
    };
    let trigger = timing.trigger.as_ref().filter(|_| can_fire);
    if let Some(trigger) = trigger {
        text += &format!(" {}", trigger.describe_pending());
    }
    if let Some(wait_ns) = wait_ns {
        text += &match (timing.every_ns, trigger) {
            (Some(every_ns), _) if wait_ns == 0 => format!(" every {}, beginning now", time(every_ns)),
            (Some(every_ns), _) => format!(" every {}, the next in {}", time(every_ns), time(wait_ns)),
            (None, None) => format!(" in {}", time(wait_ns)),
            (None, Some(_)) if wait_ns > 0 => format!(", from {} on", time(wait_ns)),
            (None, Some(_)) => String::new(),
        };
    }
    match timing.count {
        Some(count @ 2..) if can_fire => text += &format!(", {} to go", count.saturating_sub(schedule.fired)),
        None if trigger.is_some() => text += ", each time",
        _ => {}
    }
    if let Some(keep) = timing.keep {
        text += &format!(", keeping {keep}");
    }
    text
}
