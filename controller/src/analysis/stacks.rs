//! Joins samples with names.

use std::path::Path;
use std::sync::Arc;

use foldhash::HashMap;
use perftap_common::recording::frame::Location;
use perftap_common::recording::part::Part;

use super::model::{Amount, Code, Frame, Function, Place, Profile, Sampling, Site, Source};
use crate::recording::merge::Merged;
use crate::recording::symbols::Names;
use crate::support::table::Table;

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

/// The samples and the waits, and a warning for each module that could not be named.
pub fn profiles(merged: Merged, names: &Names) -> (Profile, Profile, Vec<String>) {
    let modules: Vec<_> =
        merged.modules.all.iter().map(|module| (short_name(&module.0), names.of(module))).collect();
    let unnamed = merged.modules.all.iter().filter_map(|module| {
        Some(format!("{} has no names: {}", String::from_utf8_lossy(&module.0), names.failure(module)?))
    });
    let unnamed = unnamed.collect();
    let mut functions = Table::default();
    let mut frames = |names: &[&str], module: &str, is_jit| {
        let frame = |name: &&str| Frame {
            function: functions.number(Function { name: (*name).into(), module: module.into(), is_jit })
                as usize,
        };
        names.iter().map(frame).collect()
    };
    let place = |location: &Location| match location {
        Location::Native { module, offset } => {
            let (module, places) = &modules[*module as usize];
            match places.and_then(|places| places.get(offset)).filter(|named| !named.functions.is_empty()) {
                Some(named) => Place {
                    frames: frames(
                        &named.functions.iter().map(String::as_str).collect::<Vec<_>>(),
                        module,
                        false,
                    ),
                    line: named.line.clone(),
                },
                None => Place { frames: frames(&[UNKNOWN], module, false), line: None },
            }
        }
        Location::Jit(name) => Place { frames: frames(&[name], "[jit]", true), line: None },
        Location::Unknown => Place { frames: frames(&[UNKNOWN], UNKNOWN, false), line: None },
    };
    let places = merged.locations.all.iter().map(place).collect();
    let code = Arc::new(Code {
        functions: functions.all,
        places,
        nodes: merged.nodes.all,
        thread_names: merged.thread_names.all,
    });
    let profile = |amounts: HashMap<Site, Amount>| {
        let mut stacks: Vec<_> = amounts.into_iter().collect();
        stacks.sort_unstable_by_key(|(site, _)| *site);
        Profile { code: Arc::clone(&code), stacks }
    };
    (profile(merged.samples), profile(merged.waits), unnamed)
}

fn short_name(path: &[u8]) -> String {
    Path::new(&*String::from_utf8_lossy(path)).file_name().unwrap_or_default().to_string_lossy().into_owned()
}
