//! Where the samples fell, in the JSON: functions, source lines, callers and callees, and whole stacks.

use std::cmp::Reverse;

use serde::Serialize;

use crate::analysis::calls::CallersAndCallees;
use crate::analysis::lines::{self, ChargedLine, SortOrder};
use crate::analysis::stack_sums::SelfAndTotal;
use crate::analysis::{Amount, Function, LocationKind, Profile, StackTables, hotness, scripts};

#[derive(Serialize)]
pub struct FunctionJson<'a> {
    pub name: &'a str,
    pub module: &'a str,
    /// The samples in which this is the innermost function, whether it was inlined or not.
    #[serde(rename = "self")]
    pub self_samples: u64,
    /// The samples in which the function is anywhere on the stack.
    #[serde(rename = "total")]
    pub total_samples: u64,
    /// The samples in the function's own machine code, which includes what was inlined into it.
    pub self_with_inlined: u64,
    pub self_share: f64,
    pub total_share: f64,
}

impl<'a> FunctionJson<'a> {
    /// Returns every function that is on some stack, hottest first.
    pub fn all(profile: &'a Profile) -> Vec<Self> {
        let total_weight = profile.weight() as f64;
        let functions = hotness::by_function(profile).into_iter().map(|hotness| Self {
            name: &hotness.function.name,
            module: &hotness.function.module,
            self_samples: hotness.innermost.samples,
            total_samples: hotness.total.samples,
            self_with_inlined: hotness.own_code.samples,
            self_share: hotness.innermost.weight as f64 / total_weight,
            total_share: hotness.total.weight as f64 / total_weight,
        });
        functions.collect()
    }
}

/// A function of Python, JavaScript or a similar runtime. Its `self` includes the native code that it calls.
#[derive(Serialize)]
pub struct ScriptFunctionJson<'a> {
    pub name: &'a str,
    pub file: Option<&'a str>,
    pub line: Option<u32>,
    /// The name that the function has in stacks and in `functions`.
    pub symbol: &'a str,
    /// The names of its other compiled versions.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub other_symbols: Vec<&'a str>,
    #[serde(rename = "self")]
    pub self_samples: u64,
    #[serde(rename = "total")]
    pub total_samples: u64,
    pub self_share: f64,
    pub total_share: f64,
}

impl<'a> ScriptFunctionJson<'a> {
    /// Returns every script function that is on some stack, hottest first.
    pub fn all(profile: &'a Profile) -> Vec<Self> {
        let total_weight = profile.weight() as f64;
        let functions = scripts::functions(profile).into_iter().map(|script| Self {
            name: script.name.name,
            file: script.name.file,
            line: script.name.line,
            symbol: &script.symbol.name,
            other_symbols: script.other_symbols.iter().map(|symbol| &*symbol.name).collect(),
            self_samples: script.own.samples,
            total_samples: script.total.samples,
            self_share: script.own.weight as f64 / total_weight,
            total_share: script.total.weight as f64 / total_weight,
        });
        functions.collect()
    }
}

#[derive(Serialize)]
pub struct SourceLineJson<'a> {
    file: &'a str,
    line: u32,
    function: &'a str,
    #[serde(rename = "self")]
    self_samples: u64,
}

impl<'a> SourceLineJson<'a> {
    /// Returns every source line that has samples, hottest first.
    pub fn all(profile: &'a Profile) -> Vec<Self> {
        let lines = lines::innermost(profile).into_iter().map(|(line, amount)| Self {
            file: line.file,
            line: line.number,
            function: &profile.tables.functions[line.function].name,
            self_samples: amount.samples,
        });
        lines.collect()
    }
}

/// The samples of a line or an instruction, and their shares of the window's.
#[derive(Serialize)]
pub struct SelfAndTotalJson {
    #[serde(rename = "self")]
    self_samples: u64,
    #[serde(rename = "total")]
    total_samples: u64,
    self_share: f64,
    total_share: f64,
}

impl SelfAndTotalJson {
    pub fn of(SelfAndTotal { own, total }: SelfAndTotal, total_weight: u64) -> Self {
        let share = |amount: Amount| amount.weight as f64 / total_weight.max(1) as f64;
        Self {
            self_samples: own.samples,
            total_samples: total.samples,
            self_share: share(own),
            total_share: share(total),
        }
    }
}

/// A line of one native function. Its `self` includes the code that is inlined there.
#[derive(Serialize)]
struct OwnLineJson<'a> {
    file: &'a str,
    line: u32,
    #[serde(flatten)]
    amounts: SelfAndTotalJson,
}

impl<'a> OwnLineJson<'a> {
    /// Returns every line of the function that is on some stack, hottest first.
    fn all(profile: &'a Profile, function: usize) -> Vec<Self> {
        let total_weight = profile.weight();
        let to_json = |ChargedLine { line, amounts }| Self {
            file: line.file,
            line: line.number,
            amounts: SelfAndTotalJson::of(amounts, total_weight),
        };
        lines::of_function(profile, function, SortOrder::Own).into_iter().map(to_json).collect()
    }
}

/// A line of Python. Its `self` includes the native code that it calls.
#[derive(Serialize)]
pub struct ScriptLineJson<'a> {
    pub file: &'a str,
    pub line: u32,
    /// The qualified name of its function.
    pub function: &'a str,
    #[serde(rename = "self")]
    pub self_samples: u64,
    #[serde(rename = "total")]
    pub total_samples: u64,
    pub self_share: f64,
    pub total_share: f64,
}

impl<'a> ScriptLineJson<'a> {
    /// Returns every line that has samples of its own, hottest first.
    pub fn all(profile: &'a Profile) -> Vec<Self> {
        let mut lines = lines::of_python(profile);
        lines.retain(|line| line.amounts.own.samples > 0);
        Self::of(profile, lines)
    }

    fn of(profile: &'a Profile, lines: Vec<ChargedLine<'a>>) -> Vec<Self> {
        let total_weight = profile.weight() as f64;
        let lines =
            lines.into_iter().map(|ChargedLine { line, amounts: SelfAndTotal { own, total } }| Self {
                file: line.file,
                line: line.number,
                function: profile.tables.functions[line.function].plain_name(),
                self_samples: own.samples,
                total_samples: total.samples,
                self_share: own.weight as f64 / total_weight,
                total_share: total.weight as f64 / total_weight,
            });
        lines.collect()
    }
}

/// A function that was on the stack of a thread when the thread blocked.
#[derive(Serialize)]
pub struct BlockedFunctionJson<'a> {
    name: &'a str,
    module: &'a str,
    times: u64,
    blocked_ns: u64,
}

impl<'a> BlockedFunctionJson<'a> {
    /// Returns every function of a profile of blocked time, longest blocked first.
    pub fn all(blocked: &'a Profile) -> Vec<Self> {
        let mut functions = hotness::by_function(blocked);
        functions.retain(|hotness| hotness.function.name != Function::NO_STACK);
        functions.sort_by_key(|hotness| Reverse(hotness.total.weight));
        let functions = functions.into_iter().map(|hotness| Self {
            name: &hotness.function.name,
            module: &hotness.function.module,
            times: hotness.total.samples,
            blocked_ns: hotness.total.weight,
        });
        functions.collect()
    }
}

/// The function that `report -f` names, with its callers and callees.
#[derive(Serialize)]
pub struct CallersAndCalleesJson<'a> {
    #[serde(flatten)]
    function: CallJson<'a>,
    callers: Vec<CallJson<'a>>,
    callees: Vec<CallJson<'a>>,
    /// Every line of a Python function that is on some stack.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    script_lines: Vec<ScriptLineJson<'a>>,
    /// The same for a native function.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    lines: Vec<OwnLineJson<'a>>,
}

/// A caller or a callee. Its name is null for a caller that was not found, and for the function's own code.
#[derive(Serialize)]
struct CallJson<'a> {
    name: Option<&'a str>,
    module: Option<&'a str>,
    samples: u64,
}

impl<'a> CallersAndCalleesJson<'a> {
    pub fn of(function_calls: &CallersAndCallees<'a>) -> Self {
        let profile = function_calls.profile;
        let call = |index: Option<usize>, amount: Amount| {
            let function = index.map(|index| &profile.tables.functions[index]);
            CallJson {
                name: function.map(|function| function.name.as_str()),
                module: function.map(|function| function.module.as_str()),
                samples: amount.samples,
            }
        };
        Self {
            function: call(Some(function_calls.function), function_calls.total),
            callers: function_calls.callers.iter().map(|(index, amount)| call(*index, *amount)).collect(),
            callees: function_calls.callees.iter().map(|(index, amount)| call(*index, *amount)).collect(),
            script_lines: ScriptLineJson::of(
                profile,
                lines::of_python_function(profile, function_calls.function),
            ),
            lines: OwnLineJson::all(profile, function_calls.function),
        }
    }
}

/// One distinct stack in the threads of one name.
#[derive(Serialize)]
pub struct StackJson<'a> {
    thread: &'a str,
    /// Indexes into the window's `functions`, innermost first.
    frames: Vec<usize>,
    /// False if the stack is truncated.
    whole: bool,
    /// Whether some of the frames were found by a scan of the stack, and are not proved.
    guessed: bool,
    /// The position in `frames` of the first guessed frame.
    #[serde(skip_serializing_if = "Option::is_none")]
    guessed_from: Option<usize>,
    /// If some of `frames` are unnamed code of a module, this has the offset of each such frame, and null for the others.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    offsets: Vec<Option<u64>>,
    samples: u64,
    weight: u64,
}

impl<'a> StackJson<'a> {
    pub fn all(profile: &'a Profile) -> Vec<Self> {
        let tables = &profile.tables;
        // `functions` is in the order of hotness, which is not the order of the profile's own table.
        let mut json_indexes = vec![0; tables.functions.len()];
        for (json_index, hotness) in hotness::by_function(profile).iter().enumerate() {
            json_indexes[hotness.index] = json_index;
        }
        let mut stacks = Vec::with_capacity(profile.stacks.len());
        for (stack, amount) in &profile.stacks {
            let guessed_from = first_guessed_frame(tables, stack.node);
            stacks.push(Self {
                thread: &tables.thread_names[stack.thread_name as usize],
                frames: tables.frames(stack.node).map(|frame| json_indexes[frame.function]).collect(),
                whole: stack.is_whole,
                guessed: guessed_from.is_some(),
                guessed_from,
                offsets: unnamed_offsets(tables, stack.node),
                samples: amount.samples,
                weight: amount.weight,
            });
        }
        stacks
    }
}

fn unnamed_offsets(tables: &StackTables, node: u32) -> Vec<Option<u64>> {
    let mut offsets = Vec::new();
    for location in tables.code_locations(node) {
        let offset = location.address.filter(|_| location.is_unnamed).map(|address| address.offset.0);
        offsets.extend(location.frames.iter().map(|_| offset));
    }
    if offsets.iter().any(Option::is_some) { offsets } else { Vec::new() }
}

/// Returns the number of frames that are inward of a stack's first guess, if it has one.
fn first_guessed_frame(tables: &StackTables, node: u32) -> Option<usize> {
    let mut frames = 0;
    for location in tables.locations_of(node) {
        if location.kind == LocationKind::Guess {
            return Some(frames);
        }
        if tables.is_code(location, node) {
            frames += location.frames.len();
        }
    }
    None
}
