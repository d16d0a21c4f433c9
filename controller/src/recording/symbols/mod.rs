//! Gives names to the places in a recording. A name is right or absent: a file is used only if it
//! is the one that the job ran, and a symbol only for addresses that it covers.

mod dwarf;
mod elf;
mod inflated;
pub mod kernel;
mod locate;
mod store;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;

use perftap_common::process::Pid;
use perftap_common::recording::frame::{FileOffset, Identity, Location};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::read::Recorded;

pub type Places = BTreeMap<FileOffset, Named>;

/// What a module says of one place in it. `.names` files hold these, so its fields stay as they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Named {
    /// Inlined ones first, and last the one that holds them. None where the module says nothing.
    pub functions: Vec<String>,
    /// The source file and line of the innermost.
    pub line: Option<(String, u32)>,
}

/// A module's path and identity.
type Key = (Vec<u8>, Identity);

/// The names of one window.
#[derive(Default)]
pub struct Names {
    modules: HashMap<Key, Places>,
    /// Why a module has no names.
    failures: HashMap<Key, String>,
    /// What else a reader of the names should know.
    pub warnings: Vec<String>,
}

impl Names {
    pub fn of(&self, module: &Key) -> Option<&Places> {
        self.modules.get(module)
    }

    pub fn failure(&self, module: &Key) -> Option<&str> {
        self.failures.get(module).map(String::as_str)
    }

    fn add(&mut self, module: &Key, need: &Need, found: &Found) {
        let own = need.offsets.iter().filter_map(|offset| Some((*offset, found.places.get(offset)?.clone())));
        self.modules.entry(module.clone()).or_default().extend(own);
    }
}

#[derive(Default)]
struct Need {
    offsets: BTreeSet<FileOffset>,
    seen_in: BTreeSet<Pid>,
}

struct Found {
    places: Places,
    /// Whether they come from a copy that the module's debug information was too large for.
    lacks_debug: bool,
}

/// Looks up what each window does not have stored, opening each module once, and stores it.
pub fn name_all(windows: &[Recorded]) -> Vec<Names> {
    let mut names: Vec<Names> = windows.iter().map(|window| store::read(&window.directory)).collect();
    let needs: Vec<_> = windows.iter().zip(&names).map(|(window, names)| unnamed(window, names)).collect();
    let mut all: HashMap<&Key, Need> = HashMap::new();
    for (key, need) in needs.iter().flatten() {
        let merged = all.entry(key).or_default();
        merged.offsets.extend(&need.offsets);
        merged.seen_in.extend(&need.seen_in);
    }
    let recordings: BTreeSet<PathBuf> =
        windows.iter().filter_map(|window| Some(window.directory.parent()?.into())).collect();
    let found: HashMap<&Key, _> =
        all.into_par_iter().map(|(key, need)| (key, look_up(key, &need, &recordings))).collect();
    for ((window, names), needs) in windows.iter().zip(&mut names).zip(&needs) {
        let (mut whole, mut partial) = (Vec::new(), Vec::new());
        for (key, need) in needs {
            match &found[key] {
                Ok(found) if found.lacks_debug => partial.push((key, need, found)),
                Ok(found) => whole.push((key, need, found)),
                Err(why) => drop(names.failures.insert(key.clone(), why.clone())),
            }
        }
        for (key, need, found) in &whole {
            names.add(key, need, found);
        }
        if !whole.is_empty()
            && let Err(error) = store::write(&window.directory, names)
        {
            log::info!("cannot store names in {}: {error}", window.directory.display());
        }
        // These are not stored, so that they improve once the module's own file is back.
        partial.sort_by_key(|(key, ..)| &key.0);
        for (key, need, found) in partial {
            names.add(key, need, found);
            names.warnings.push(format!(
                "{} has no source lines or inlined functions: its file has gone, and its debug information \
                 was too large to copy; put that file back and report again",
                String::from_utf8_lossy(&key.0)
            ));
        }
    }
    names
}

fn unnamed(window: &Recorded, names: &Names) -> HashMap<Key, Need> {
    let merged = &window.merged;
    let mut needs: Vec<Need> = merged
        .seen_in
        .iter()
        .map(|seen_in| Need { offsets: BTreeSet::new(), seen_in: seen_in.clone() })
        .collect();
    let stored: Vec<_> = merged.modules.all.iter().map(|module| names.of(module)).collect();
    for location in &merged.locations.all {
        if let Location::Native { module, offset } = location
            && stored[*module as usize].is_none_or(|stored| !stored.contains_key(offset))
        {
            needs[*module as usize].offsets.insert(*offset);
        }
    }
    merged.modules.all.iter().cloned().zip(needs).filter(|(_, need)| !need.offsets.is_empty()).collect()
}

/// `None` unless the name is a mangled one, of Rust or of C++.
fn demangled(name: &str) -> Option<String> {
    let of_cpp = || cpp_demangle::Symbol::new(name).ok()?.demangle().ok();
    match rustc_demangle::try_demangle(name) {
        Ok(of_rust) => Some(format!("{of_rust:#}")),
        // Without the prefix, a C function called `f` would be read as the type `float`.
        Err(_) => name.starts_with("_Z").then(of_cpp).flatten(),
    }
}

fn look_up((path, identity): &Key, need: &Need, recordings: &BTreeSet<PathBuf>) -> Result<Found, String> {
    let began = std::time::Instant::now();
    let found = match identity {
        Identity::Boot(boot) => {
            kernel::name(boot, &need.offsets).map(|places| Found { places, lacks_debug: false })
        }
        _ => locate::module(path, identity, &need.seen_in, recordings)
            .and_then(|file| elf::name(&file, &need.offsets)),
    };
    log::debug!(
        "named {} places of {} in {:?}",
        need.offsets.len(),
        String::from_utf8_lossy(path),
        began.elapsed()
    );
    found
}
