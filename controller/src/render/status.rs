//! `status`, `ls` and `clean`.

use perftap_common::clock;
use perftap_common::control::{Activity, Member};
use perftap_common::process::{self, Stat};
use serde_json::{Value, json};

use super::json::SCHEMA;
use super::text::{self, Style, printable};
use super::units::time;
use crate::sessions::Session;

fn agents(session: &Session) -> impl Iterator<Item = &Member> {
    session.members.iter().filter(|member| member.is_serving())
}

fn state(member: &Member) -> &'static str {
    if member.slot.activity == Activity::Measuring { "measuring" } else { "idle" }
}

fn command(member: &Member) -> Option<String> {
    Stat::read(member.slot.process.pid).filter(|stat| stat.id == member.slot.process).map(|stat| stat.name)
}

fn warnings(session: &Session) -> Vec<String> {
    let failures = agents(session).filter_map(|member| {
        let (window, why) = member.slot.failure.as_ref()?;
        Some(format!("pid {}, window {window}: {why}", member.slot.process.pid))
    });
    let unforwarded = agents(session).filter_map(|member| member.slot.unforwarded.clone());
    session.wanted.notice.iter().cloned().chain(failures).chain(unforwarded).chain(session.losses()).collect()
}

pub fn json(session: &Session) -> Value {
    let agent = |member: &Member| {
        json!({
            "host": process::host(),
            "pid": member.slot.process.pid,
            "rank": member.slot.rank,
            "state": state(member),
            "command": command(member),
            "outside": member.slot.outside,
        })
    };
    json!({
        "schema": SCHEMA,
        "session": session.name(),
        "segment": session.segment.to_string(),
        "output": session.wanted.session.output().to_string_lossy(),
        "window": session.wanted.order.as_ref().map(|order| json!({"index": order.window, "label": order.label})),
        "last_window": session.wanted.last_window,
        "agents": agents(session).map(agent).collect::<Vec<_>>(),
        "warnings": warnings(session),
    })
}

fn doing(session: &Session) -> String {
    let Some(order) = &session.wanted.order else {
        return session.wanted.last_window.map_or("idle".into(), |last| format!("idle after window {last}"));
    };
    let label = order.label.as_ref().map(|label| format!(" \"{label}\"")).unwrap_or_default();
    let limit = order.duration_ns.map(|limit| format!(" of {}", time(limit))).unwrap_or_default();
    format!(
        "measuring window {}{label}, {}{limit}",
        order.window,
        time(clock::monotonic_ns().saturating_sub(order.id))
    )
}

pub fn describe(session: &Session, style: Style) -> String {
    let mut lines =
        vec![format!("{}: {}", style.bold(&printable(session.name().as_str())), printable(&doing(session)))];
    let output = session.wanted.session.output().display().to_string();
    let segment = session.segment.word_path().display().to_string();
    lines.extend(text::columns(
        "<<",
        vec![vec!["records in".into(), output], vec!["command word".into(), segment]],
    ));
    lines.push(String::new());
    let mut rows = vec![["pid", "command", "agent", "state"].map(String::from).to_vec()];
    rows.extend(agents(session).map(|member| {
        let place = if member.slot.outside { "outside" } else { "inside" };
        vec![
            member.slot.process.pid.to_string(),
            command(member).unwrap_or_else(|| "(ended)".into()),
            place.into(),
            state(member).into(),
        ]
    }));
    lines.extend(text::table("><<<", rows, style));
    lines.extend(warnings(session).iter().flat_map(|warning| text::wrapped("  ! ", warning)));
    text::joined(lines)
}

pub fn list(sessions: &[Session], style: Style) -> String {
    let mut rows = vec![["session", "agents", "state", "records in"].map(String::from).to_vec()];
    rows.extend(sessions.iter().map(|session| {
        let output = session.wanted.session.output().display().to_string();
        vec![session.name().to_string(), agents(session).count().to_string(), doing(session), output]
    }));
    text::joined(text::table("<><<", rows, style))
}

pub fn removed(segments: &[String]) -> String {
    text::joined(segments.iter().map(|segment| format!("removed {}", printable(segment))).collect())
}
