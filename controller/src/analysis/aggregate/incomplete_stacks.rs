//! Writes the warnings about stacks that are cut short, that have guessed frames, or that lack their Python frames.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::analysis::model::{CutCause, LocationKind, Profile};
use crate::support::sum::saturating_sum;
use crate::support::units::{count, list_first, percent};

/// The number of modules that one warning names, at most.
const MAX_MODULES: usize = 3;

const CUT_SHORT: &str = "are cut short of their root";

/// Returns a warning for each way in which some of the profile's stacks are incomplete or uncertain.
pub fn describe(profile: &Profile) -> Vec<String> {
    let samples = profile.samples();
    let of_all = |part: u64, noun: &str| {
        format!("{} of {} {noun} ({})", count(part), count(samples), percent(part, samples))
    };
    let mut warnings = Vec::new();

    let mut unexplained = samples - profile.whole_samples();
    for cause in [CutCause::StackCopy, CutCause::NoRule, CutCause::BadRule, CutCause::OtherStack] {
        if let Some(marked) = MarkedStacks::find(profile, LocationKind::Cut(cause)) {
            unexplained = unexplained.saturating_sub(marked.samples());
            warnings.push(format!(
                "{} {CUT_SHORT} {}",
                of_all(marked.samples(), "stacks"),
                explain_cut(cause, &marked)
            ));
        }
    }
    // The first release recorded no causes.
    if unexplained > 0 {
        warnings.push(format!(
            "{} {CUT_SHORT}, by --stack-size or by code with no unwind rules",
            of_all(unexplained, "stacks")
        ));
    }
    if let Some(marked) = MarkedStacks::find(profile, LocationKind::Guess) {
        warnings.push(format!(
            "{} have guessed callers, since code in {} has no unwind rules; exports and the page mark the \
             place with [guessed]",
            of_all(marked.samples(), "stacks"),
            marked.list_modules()
        ));
    }
    let unread = profile.unread_python_samples();
    if unread > 0 {
        warnings.push(format!(
            "{} have no Python frames, and count as [python not read]; that happens when a thread runs on before \
             it can be read, as on a busy machine or in its first samples",
            of_all(unread, "samples")
        ));
    }
    warnings
}

/// Returns the cause, the modules and the remedy.
fn explain_cut(cause: CutCause, marked: &MarkedStacks<'_>) -> String {
    let modules = marked.list_modules();
    match cause {
        CutCause::StackCopy => {
            format!("where the sample's copy of the stack ends, in {modules}; raise --stack-size")
        }
        CutCause::NoRule => {
            // Generated code has a placeholder for its module.
            let remedy = if marked.by_module[0].0.starts_with('[') {
                "have its runtime keep frame pointers, as Java does with -XX:+PreserveFramePointer"
            } else {
                "build that with -fasynchronous-unwind-tables or -fno-omit-frame-pointer"
            };
            format!("by code with no unwind rules, in {modules}; {remedy}")
        }
        CutCause::BadRule => format!(
            "by unwind rules that lead to no known code, in {modules}; that is usual for coroutines with \
             stacks of their own, and otherwise its .cfi directives need correcting"
        ),
        CutCause::OtherStack => format!(
            "where Go has called C, in {modules}, because the goroutine's stack had changed or could not be \
             read; build with CGO_CFLAGS='-O2 -fno-omit-frame-pointer'"
        ),
    }
}

/// The samples that have one kind of mark, by the module of the machine code just inward of the mark.
struct MarkedStacks<'a> {
    /// The module with the most samples comes first. There is at least one.
    by_module: Vec<(&'a str, u64)>,
}

impl<'a> MarkedStacks<'a> {
    /// Returns `None` if no sample has the mark.
    fn find(profile: &'a Profile, mark: LocationKind) -> Option<Self> {
        let tables = &*profile.tables;
        if !tables.locations.iter().any(|location| location.kind == mark) {
            return None;
        }
        let mut by_module: BTreeMap<&str, u64> = BTreeMap::new();
        for (stack, amount) in &profile.stacks {
            let mut module = "[unknown]";
            for location in tables.locations_of(stack.node) {
                if location.kind == mark {
                    let sum = by_module.entry(module).or_default();
                    *sum = sum.saturating_add(amount.samples);
                    break;
                }
                if matches!(location.kind, LocationKind::MachineCode | LocationKind::PythonTrampoline) {
                    module = &tables.functions[location.frames[0].function].module;
                }
            }
        }
        let mut by_module = Vec::from_iter(by_module);
        by_module.sort_by_key(|(_, samples)| Reverse(*samples));
        (!by_module.is_empty()).then_some(Self { by_module })
    }

    fn samples(&self) -> u64 {
        saturating_sum(self.by_module.iter().map(|(_, samples)| *samples))
    }

    /// Returns a text such as `libblas.so (12), job (3)`, or only the module if there is one.
    fn list_modules(&self) -> String {
        if let [(only, _)] = self.by_module[..] {
            return only.into();
        }
        let names = self.by_module.iter().map(|(module, samples)| format!("{module} ({})", count(*samples)));
        list_first(names, MAX_MODULES)
    }
}
