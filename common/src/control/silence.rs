//! Explains why agents have not answered a command.

use std::time::Duration;

use super::error::Error;
use super::protocol::slot::{Member, Presence};
use super::session::{Session, describe_agent};
use crate::process::Stat;

/// A message names at most this many of the agents that did not answer.
const MAX_NAMED_AGENTS: usize = 8;

/// Returns the error for the `silent` ones among `asked` agents.
pub fn explain(session: &Session, silent: &[&Member], asked: usize, timeout: Duration) -> Error {
    let reasons: Vec<String> =
        silent.iter().take(MAX_NAMED_AGENTS).map(|member| describe_silent_agent(session, member)).collect();
    Error::Silent(format!(
        "{} of {} agents did not answer in {}: {}",
        silent.len(),
        asked.max(silent.len()),
        humantime::format_duration(timeout),
        reasons.join("; ")
    ))
}

fn describe_silent_agent(session: &Session, member: &Member) -> String {
    let (pid, who) = (member.slot.process.pid, describe_agent(&member.slot));
    if !member.slot.outside && Stat::read(pid).is_some_and(|stat| stat.is_stopped()) {
        format!("{who} is stopped; continue it with `kill -CONT {pid}`")
    } else if member.presence == Presence::Here {
        format!("the agent of {who} is busy or stopped; try a longer --timeout")
    } else {
        session.describe_lost_agent(member)
    }
}
