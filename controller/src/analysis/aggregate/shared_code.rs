//! Says which functions of a window share their machine code, since the samples there are shown under one name.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use perftap_common::recording::frame::Location;

use crate::recording::merge::{Amount, MergedStacks};
use crate::recording::symbols::{AddressInfo, WindowSymbols};
use crate::support::sum::saturating_sum;

/// Shared code is mentioned if at least one in this many samples falls in it, and more than a stray few.
const MIN_SHARE_DIVISOR: u64 = 100;
const MIN_SAMPLES: u64 = 10;
const MAX_WARNINGS: usize = 3;
const MAX_OTHERS_NAMED: usize = 2;

/// A function that a report names, and those whose samples it has too.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SharedCode<'a> {
    shown: &'a str,
    others: &'a [String],
}

/// Returns a warning for each of the hottest pieces of shared code.
pub fn describe_shared_code(stacks: &MergedStacks, symbols: &WindowSymbols) -> Vec<String> {
    let modules: Vec<_> = stacks.modules.iter().map(|module| symbols.modules.get(module)).collect();
    let info_at = |location: &Location| match location {
        Location::Native { module, offset } => modules[*module as usize]?.get(offset),
        _ => None,
    };
    let infos: Vec<Option<&AddressInfo>> = stacks.locations.iter().map(info_at).collect();
    let mut amounts: BTreeMap<SharedCode<'_>, Amount> = BTreeMap::new();
    for (stack, amount) in &stacks.sums.samples {
        if let Some(info) = infos[stacks.nodes[stack.node as usize].location as usize]
            && !info.shared_with.is_empty()
            && let Some(shown) = info.functions.last()
        {
            *amounts.entry(SharedCode { shown, others: &info.shared_with }).or_default() += *amount;
        }
    }
    let min_weight =
        saturating_sum(stacks.sums.samples.values().map(|amount| amount.weight)) / MIN_SHARE_DIVISOR;
    amounts.retain(|_, amount| amount.weight >= min_weight && amount.samples >= MIN_SAMPLES);
    let mut hottest = Vec::from_iter(amounts);
    hottest.sort_by_key(|(_, amount)| Reverse(amount.weight));
    hottest.iter().take(MAX_WARNINGS).map(|(code, _)| describe(code)).collect()
}

fn describe(SharedCode { shown, others }: &SharedCode<'_>) -> String {
    let listed = match others {
        [other] => format!("`{shown}` and `{other}`"),
        _ if others.len() <= MAX_OTHERS_NAMED => format!("`{shown}`, `{}`", others.join("` and `")),
        _ => format!("`{shown}`, `{}` and others", others[..MAX_OTHERS_NAMED].join("`, `")),
    };
    format!("{listed} share their machine code, so their samples are all shown under the first name")
}
