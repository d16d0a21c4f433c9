//! Writes the warnings that say why many samples have no function name, and how to get one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use perftap_common::recording::frame::Module;

use crate::analysis::model::{ModuleFile, Profile};
use crate::recording::symbols::Unnamed;
use crate::support::sum::saturating_sum;
use crate::support::units::list_first;

/// There are warnings if more than this share of the samples has no name.
const MAX_UNEXPLAINED_SHARE: f64 = 0.05;

/// Beside the main cause, one with less than this share of the samples is not worth a warning.
const MIN_CAUSE_SHARE: f64 = 0.01;

/// The number of modules that one warning names, at most.
const MAX_MODULES: usize = 3;

/// A runtime that generates code, which is recognised by its module.
struct Runtime {
    /// The name of the module's file, without its version.
    modules: &'static [&'static str],
    remedy: &'static str,
}

const RUNTIMES: [Runtime; 3] = [
    Runtime {
        modules: &["libjvm"],
        remedy: "give java -XX:+PreserveFramePointer, and either run `jcmd PID Compiler.perfmap` before the window \
                 ends or add -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit",
    },
    Runtime { modules: &["node", "nodejs", "libnode"], remedy: "give node --perf-basic-prof" },
    Runtime {
        modules: &["libdnnl", "libtorch_cpu"],
        remedy: "for oneDNN's kernels, set ONEDNN_JIT_PROFILE=2 in the job",
    },
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Stripped,
    /// The code is in no module, so it was generated at run time.
    Generated,
    Vdso,
    /// The code is in one of perftap's own libraries, which are stripped.
    Perftap,
    /// The module's symbols could not be read at all, which has a warning of its own.
    NoSymbols,
}

/// Returns a warning for each cause of unnamed samples, the largest first, or none if there are few such samples.
pub fn describe(profile: &Profile) -> Vec<String> {
    let tables = &*profile.tables;
    let mut by_cause: BTreeMap<Cause, BTreeMap<&str, u64>> = BTreeMap::new();
    for (stack, amount) in &profile.stacks {
        let leaf = tables.innermost(stack.node);
        if leaf.is_unnamed {
            let module = leaf.address.map(|address| &tables.modules[address.module as usize]);
            let name = module.map_or("", |module| &module.name);
            let sum = by_cause.entry(cause_in(module)).or_default().entry(name).or_default();
            *sum = sum.saturating_add(amount.weight);
        }
    }
    let mut weights: Vec<(Cause, u64)> = by_cause
        .iter()
        .map(|(cause, by_module)| (*cause, saturating_sum(by_module.values().copied())))
        .collect();
    weights.sort_by_key(|(_, weight)| Reverse(*weight));
    let total_weight = profile.weight() as f64;
    if saturating_sum(weights.iter().map(|(_, weight)| *weight)) as f64
        <= MAX_UNEXPLAINED_SHARE * total_weight
    {
        return Vec::new();
    }
    // There are so few causes that the largest always remains.
    weights.retain(|(_, weight)| *weight as f64 >= MIN_CAUSE_SHARE * total_weight);

    let format_share = profile.share_formatter();
    let mut warnings = Vec::new();
    for (cause, weight) in weights {
        let modules = list_modules(&by_cause[&cause]);
        let explanation = match cause {
            Cause::Stripped => format!(
                "they are in stripped code of {modules}; install the debug package or set DEBUGINFOD_URLS, and \
                 report again, or build without -s and strip"
            ),
            Cause::Generated => {
                format!(
                    "they are in generated code that no perf map names; {}",
                    advise_runtimes(&tables.modules)
                )
            }
            Cause::Vdso => {
                "they are in the vDSO, which reads the clock and names only its entry points".into()
            }
            Cause::Perftap => "they are in perftap's own code for regions and GPUs".into(),
            Cause::NoSymbols => format!("no symbols were found for them in {modules}"),
        };
        warnings
            .push(format!("{} of the samples have no function name: {explanation}", format_share(weight)));
    }
    warnings
}

fn cause_in(module: Option<&ModuleFile>) -> Cause {
    match module {
        None => Cause::Generated,
        Some(module) if module.why_unnamed != Unnamed::Stripped => Cause::NoSymbols,
        Some(module) if module.name == Module::VDSO => Cause::Vdso,
        Some(module) if module.name.starts_with("libperftap") => Cause::Perftap,
        Some(_) => Cause::Stripped,
    }
}

/// Lists the modules with the most weight.
fn list_modules(weights: &BTreeMap<&str, u64>) -> String {
    let mut modules: Vec<&str> = weights.keys().copied().collect();
    modules.sort_by_key(|module| Reverse(weights[module]));
    list_first(modules.iter(), MAX_MODULES)
}

/// Returns the remedy for each runtime that is among the window's modules.
fn advise_runtimes(modules: &[ModuleFile]) -> String {
    let stems: Vec<&str> = modules.iter().filter_map(|module| module.name.split('.').next()).collect();
    let present =
        RUNTIMES.iter().filter(|runtime| runtime.modules.iter().any(|module| stems.contains(module)));
    let remedies: Vec<&str> = present.map(|runtime| runtime.remedy).collect();
    if remedies.is_empty() {
        "have the runtime write a perf map or a jitdump".into()
    } else {
        remedies.join("; ")
    }
}
