//! Joins samples with names.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use perftap_common::recording::frame::{Location, Module};
use perftap_common::recording::part::Part;

use super::model::{Frame, Function, Profile, Sampling, Source, Stack};
use crate::symbols::Names;

const UNKNOWN: &str = "[unknown]";

/// The least that any agent could sample.
pub fn sampling(parts: &[&Part]) -> Option<Sampling> {
    let sampling =
        parts.iter().filter_map(|part| part.begin.sampling.as_ref()).min_by_key(|sampling| match sampling
            .source
        {
            Err(_) => 0,
            Ok(Source::PerfUserOnly) => 1,
            Ok(_) => 2,
        })?;
    Some(Sampling { event: sampling.event.clone(), rate: sampling.rate, source: sampling.source.clone() })
}

/// Also returns a warning for each module that could not be named.
pub fn profile(parts: &[&Part], names: &Names) -> (Profile, Vec<String>) {
    let mut functions = Functions::default();
    let mut stacks = Vec::new();
    let mut unnamed = Vec::new();
    for part in parts {
        let tables = &part.profile;
        let modules: Vec<_> =
            tables.modules.iter().map(|module| (short_name(module), names.of(module))).collect();
        unnamed.extend(tables.modules.iter().filter_map(|module| {
            Some(format!(
                "{} has no names: {}",
                String::from_utf8_lossy(&module.path),
                names.failure(module)?
            ))
        }));
        let frames: Vec<Vec<Frame>> = (tables.locations.iter())
            .map(|location| match location {
                Location::Native { module, offset } => {
                    let (module, places) = &modules[*module as usize];
                    match places.and_then(|places| places.get(offset)).filter(|symbols| !symbols.is_empty()) {
                        Some(symbols) => functions.frames(symbols.iter().map(String::as_str), module, false),
                        None => functions.frames([UNKNOWN].into_iter(), module, false),
                    }
                }
                Location::Jit(name) => functions.frames([name.as_str()].into_iter(), "[jit]", true),
                Location::Unknown => functions.frames([UNKNOWN].into_iter(), UNKNOWN, false),
            })
            .collect();

        let mut tallies: BTreeMap<(&str, u32, bool), (u64, u64)> = BTreeMap::new();
        for sample in &tables.samples {
            let (samples, weight) = tallies
                .entry((&tables.threads[sample.thread as usize].name, sample.node, sample.whole))
                .or_default();
            (*samples, *weight) = (*samples + 1, weight.saturating_add(sample.weight.max(1)));
        }
        stacks.extend(tallies.into_iter().map(|((thread, node, is_whole), (samples, weight))| Stack {
            thread: thread.into(),
            frames: part.stack(node).flat_map(|location| &frames[location as usize]).copied().collect(),
            is_whole,
            samples,
            weight,
        }));
    }
    (Profile { functions: functions.all, stacks }, unnamed)
}

fn short_name(module: &Module) -> String {
    let path = String::from_utf8_lossy(&module.path);
    Path::new(&*path).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

#[derive(Default)]
struct Functions {
    all: Vec<Function>,
    places: HashMap<Function, usize>,
}

impl Functions {
    /// All but the last of `names` were inlined.
    fn frames<'a>(
        &mut self,
        names: impl ExactSizeIterator<Item = &'a str>,
        module: &str,
        is_jit: bool,
    ) -> Vec<Frame> {
        let count = names.len();
        let frame = |(depth, name): (usize, &str)| {
            let function = Function { name: name.into(), module: module.into(), is_jit };
            let function = *self.places.entry(function).or_insert_with_key(|function| {
                self.all.push(function.clone());
                self.all.len() - 1
            });
            Frame { function, is_inlined: depth + 1 < count }
        };
        names.enumerate().map(frame).collect()
    }
}
