//! The text of `perftap status`, `perftap ls` and `perftap clean`.

use perftap_common::name::SHM_DIRECTORY;

use super::layout::{self, or_dash, row};
use crate::output::status::{AgentStatus, SessionStatus};
use crate::support::terminal::{Style, printable};

/// If a session has more agents than this, the table lists only the first [`FIRST_AGENTS`], and those whose
/// state differs from the usual one.
const MAX_AGENT_ROWS: usize = 32;
const FIRST_AGENTS: usize = 4;

/// Renders one session with its agents.
pub fn render_session(status: &SessionStatus, style: Style) -> String {
    let is_parallel = status.ranks() > 0 || status.hosts() > 1;
    let size = if is_parallel { status.describe_size() + ", " } else { String::new() };
    let name = style.bold(&printable(&status.session));
    let mut lines = vec![format!("{name}: {size}{}", printable(&status.describe_state()))];
    let mut facts = vec![
        row(&["records in", &status.output]),
        row(&["command word", &format!("{SHM_DIRECTORY}/{}", status.segment)]),
    ];
    if let Some(cgroup) = status.cgroup() {
        facts.insert(0, row(&["cgroup", cgroup]));
    }
    for pending in status.all_pending() {
        facts.push(row(&["pending", &pending.description]));
    }
    lines.extend(layout::columns("<<", facts));
    lines.push(String::new());
    lines.extend(render_agents(&status.agents, is_parallel, style));
    for warning in &status.warnings {
        lines.extend(layout::wrap("  ! ", warning));
    }
    layout::join_lines(lines)
}

/// Renders the table of agents, which has their ranks and hosts only if the job `is_parallel`.
fn render_agents(agents: &[AgentStatus], is_parallel: bool, style: Style) -> Vec<String> {
    let first_column = if is_parallel { 0 } else { 2 };
    let usual_state = agents.get(agents.len() / 2).map(|agent| &agent.state);
    let is_listed = |(index, agent): &(usize, &AgentStatus)| {
        agents.len() <= MAX_AGENT_ROWS || *index < FIRST_AGENTS || Some(&agent.state) != usual_state
    };
    let mut rows = vec![row(&["rank", "host", "pid", "command", "agent", "state"][first_column..])];
    let mut unlisted = agents.len();
    for (_, agent) in agents.iter().enumerate().filter(is_listed).take(MAX_AGENT_ROWS) {
        let rank = or_dash(agent.rank.map(|rank| rank.to_string()));
        let command = agent.command.as_deref().unwrap_or("(ended)");
        let place = if agent.outside { "outside" } else { "inside" };
        rows.push(row(
            &[&*rank, &agent.host, &agent.pid.to_string(), command, place, &agent.state][first_column..]
        ));
        unlisted -= 1;
    }
    let mut lines = layout::table(&"><><<<"[first_column..], rows, style);
    if unlisted > 0 {
        lines.push(format!("  and {unlisted} more, which --json lists"));
    }
    lines
}

/// Renders a table with one row for each session. It has a column of cgroups only if some session has one.
pub fn render_list(statuses: &[SessionStatus], style: Style) -> String {
    let columns = if statuses.iter().any(|status| status.cgroup().is_some()) { 5 } else { 4 };
    let mut rows = vec![row(&["session", "agents", "state", "records in", "cgroup"][..columns])];
    for status in statuses {
        let agents = status.agents.len().to_string();
        let (state, cgroup) = (status.describe_state(), status.cgroup().unwrap_or("-"));
        rows.push(row(&[&*status.session, &agents, &state, &status.output, cgroup][..columns]));
    }
    layout::join_lines(layout::table(&"<><<<"[..columns], rows, style))
}

/// Renders the segments that `clean` has removed.
pub fn render_removed(segments: &[String]) -> String {
    layout::join_lines(segments.iter().map(|segment| format!("removed {}", printable(segment))).collect())
}
