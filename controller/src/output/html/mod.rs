//! `--html`: one file that needs no network. Its markup, style and script are in `controller/page`.

mod curves;
mod tree;

use std::io::{self, Write};

use serde_json::{Value, json};

use super::{json as report, text};
use crate::analysis::diff::Diff;
use crate::analysis::{Rank, Ranks, Window};
use crate::support::units::TICK_NS;
use tree::Names;

const MARKUP: &str = include_str!("../../../page/page.html");
const STYLE: &str = include_str!("../../../page/page.css");
const SCRIPTS: [&str; 5] = [
    include_str!("../../../page/dom.js"),
    include_str!("../../../page/tree.js"),
    include_str!("../../../page/flame.js"),
    include_str!("../../../page/panels.js"),
    include_str!("../../../page/main.js"),
];

/// Of all windows' flame graphs together. Past it the smallest frames are counted in their callers.
const MOST_FRAMES: usize = 120_000;

const HEAT_FUNCTIONS: usize = 10;
const REGIONS: usize = 500;
const THREADS: usize = 10;
const SCRIPT_FUNCTIONS: usize = 10;

/// Of the changes that could be chance.
const INSIGNIFICANT: usize = 3;

pub fn write(windows: &[Window], diff: Option<&Diff<'_>>, out: &mut dyn Write) -> io::Result<()> {
    let mut names = Names::default();
    let most_frames = (MOST_FRAMES / windows.len().max(1)).max(300);
    let shown: Vec<Value> =
        windows.iter().map(|window| self::window(window, &mut names, most_frames)).collect();
    let diff = diff.map(|diff| {
        let mut fields = text::diff::json(diff);
        let mut room = 0..INSIGNIFICANT;
        if let Some(shifts) = fields["functions"].as_array_mut() {
            shifts.retain(|shift| shift["significant"] == true || room.next().is_some());
        }
        fields
    });
    let data = json!({"windows": shown, "functions": names.all(), "diff": diff});
    // With no `<` in it, no name can end the element that holds it.
    let body = format!(
        "<script type=\"application/json\" id=\"data\">{}</script>",
        data.to_string().replace('<', "\\u003c")
    );
    let (head, tail) = MARKUP.split_once("</body>").unwrap_or_default();
    write!(
        out,
        "{}{body}\n<script>\n\"use strict\";\n{}</script>\n</body>{tail}",
        head.replace("</style>", &format!("{STYLE}</style>")),
        SCRIPTS.concat()
    )
}

fn window(window: &Window, names: &mut Names, most_frames: usize) -> Value {
    let mut fields = report::heading(window);
    let region = |region: &crate::analysis::Region| {
        let counters = report::counters(&region.counters);
        json!({"name": region.name, "depth": region.depth, "calls": region.calls, "wall_ns": region.wall_ns, "self_wall_ns": region.self_wall_ns, "counters": counters})
    };
    fields["session"] = window.session.clone().into();
    fields["headline"] = text::ranks::headlines(window).into();
    fields["tree"] = tree::of(&window.profile, names, most_frames);
    fields["blocked"] = tree::of(&window.blocked, names, most_frames / 4);
    fields["curves"] = curves::of(window);
    fields["script_functions"] =
        report::script_functions(window).into_iter().take(SCRIPT_FUNCTIONS).collect();
    fields["threads"] = threads(window);
    fields["regions"] = text::regions::longest(window, REGIONS).map(region).collect();
    fields["regions_left_out"] = window.regions.len().saturating_sub(REGIONS).into();
    fields["heat"] =
        window.ranks.as_ref().filter(|ranks| ranks.each.len() > 1).map(|ranks| heat(window, ranks)).into();
    fields
}

/// Those with the most samples. A renamed thread comes once for each name.
fn threads(window: &Window) -> Value {
    let mut threads = Vec::new();
    for process in &window.processes {
        for thread in &process.threads {
            let sampled = thread.names.iter().filter(|named| named.samples > 0);
            threads.extend(sampled.map(|named| (process, thread.tid, named)));
        }
    }
    threads.sort_by_key(|(_, _, named)| std::cmp::Reverse(named.samples));
    let shown = threads.iter().take(THREADS).map(|(process, tid, named)| {
        json!({"name": named.name, "tid": tid, "process": process.title(), "samples": named.samples})
    });
    shown.collect()
}

/// Each rank's CPU time, and its weight in the hottest functions outside MPI.
fn heat(window: &Window, ranks: &Ranks) -> Value {
    let functions = &window.profile.code.functions;
    let mut most = vec![0; functions.len()];
    ranks
        .each
        .iter()
        .flat_map(|rank| &rank.chosen.work)
        .for_each(|(function, weight)| most[*function] = most[*function].max(*weight));
    let mut hottest: Vec<usize> = (0..functions.len()).filter(|function| most[*function] > 0).collect();
    hottest.sort_by_key(|function| std::cmp::Reverse(most[*function]));
    let row = |function: &usize| {
        let weight = |rank: &Rank| {
            let work = &rank.chosen.work;
            let weight = work.binary_search_by_key(function, |(other, _)| *other).map_or(0, |at| work[at].1);
            rank.sample_count().is_ok().then_some(weight)
        };
        json!({"name": functions[*function].name, "unit": "", "values": ranks.each.iter().map(weight).collect::<Vec<_>>()})
    };
    let cpu: Option<Vec<u64>> = ranks.each.iter().map(|rank| rank.cpu_ns).collect();
    let resolution = ranks.each.iter().any(|rank| rank.is_in_ticks).then_some(TICK_NS);
    let rows = cpu
        .map(|values| json!({"name": "CPU time", "unit": "ns", "resolution": resolution, "values": values}))
        .into_iter()
        .chain(hottest.iter().take(HEAT_FUNCTIONS).map(row));
    json!({
        "ranks": ranks.each.iter().map(|rank| rank.number).collect::<Vec<_>>(),
        "hosts": ranks.each.iter().map(|rank| &rank.host).collect::<Vec<_>>(),
        "rows": rows.collect::<Vec<_>>(),
    })
}
