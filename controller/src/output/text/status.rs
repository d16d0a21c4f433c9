//! `status`, `ls` and `clean`.

use perftap_common::name::SHM_DIRECTORY;

use super::terminal::{self, Style, printable};
use crate::session::status::{Agent, View};

/// Past this, only the agents that are not in step with the rest are listed.
const MOST_ROWS: usize = 32;

pub fn describe(view: &View, style: Style) -> String {
    let is_spread = view.ranks() > 0 || view.hosts() > 1;
    let census = if is_spread { view.census() + ", " } else { String::new() };
    let mut lines =
        vec![format!("{}: {census}{}", style.bold(&printable(&view.session)), printable(&view.doing()))];
    let mut facts = vec![
        vec!["records in".into(), view.output.clone()],
        vec!["command word".into(), format!("{SHM_DIRECTORY}/{}", view.segment)],
    ];
    facts.extend(view.pending.iter().map(|pending| vec!["pending".into(), pending.description.clone()]));
    lines.extend(terminal::columns("<<", facts));
    lines.push(String::new());

    let row = |agent: &Agent| {
        let rank = agent.rank.map_or("-".into(), |rank| rank.to_string());
        let command = agent.command.clone().unwrap_or_else(|| "(ended)".into());
        let place = if agent.outside { "outside" } else { "inside" };
        vec![rank, agent.host.clone(), agent.pid.to_string(), command, place.into(), agent.state.clone()]
    };
    let usual = view.agents.get(view.agents.len() / 2).map(|agent| &agent.state);
    let is_shown = |(index, agent): &(usize, &Agent)| {
        view.agents.len() <= MOST_ROWS || *index < 4 || Some(&agent.state) != usual
    };
    let heading = ["rank", "host", "pid", "command", "agent", "state"].map(String::from).to_vec();
    let rows = view.agents.iter().enumerate().filter(is_shown).take(MOST_ROWS).map(|(_, agent)| row(agent));
    let skipped = if is_spread { 0 } else { 2 };
    let rows: Vec<_> = [heading].into_iter().chain(rows).map(|mut row| row.split_off(skipped)).collect();
    let more = view.agents.len() + 1 - rows.len();
    lines.extend(terminal::table(&"><><<<"[skipped..], rows, style));
    lines.extend((more > 0).then(|| format!("  and {more} more, which --json lists")));
    lines.extend(view.warnings.iter().flat_map(|warning| terminal::wrapped("  ! ", warning)));
    terminal::joined(lines)
}

pub fn list(views: &[View], style: Style) -> String {
    let mut rows = vec![["session", "agents", "state", "records in"].map(String::from).to_vec()];
    rows.extend(views.iter().map(|view| {
        vec![view.session.clone(), view.agents.len().to_string(), view.doing(), view.output.clone()]
    }));
    terminal::joined(terminal::table("<><<", rows, style))
}

pub fn removed(segments: &[String]) -> String {
    terminal::joined(segments.iter().map(|segment| format!("removed {}", printable(segment))).collect())
}
