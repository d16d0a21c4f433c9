//! Leaves the script frames or the native frames out of a window's stacks, for `--frames`.
//!
//! No sample is dropped. One that would have no frame left, or would seem to be in its caller's own code, gets a
//! placeholder. The tables of functions and locations only grow, so that every index into them stays valid.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::model::{
    Amount, FrameChoice, Function, FunctionKind, LocationKind, Profile, StackTables, SymbolizedLocation,
    ThreadStack, Window,
};
use super::operators;
use super::scripts::ScriptIndex;
use crate::recording::merge::{CallTreeNode, IndexSet};

/// Among script frames, this stands for a stack that has none.
const NATIVE_CODE: &str = "[native code]";
/// Among native frames, this stands for the machine code that was compiled from a script.
const SCRIPT_CODE: &str = "[script code]";
const OPERATOR_MODULE: &str = "[torch]";

/// Gives the window's stacks the chosen frames. Without a choice, a window with Python gets its script profile.
pub fn apply(window: &mut Window, choice: Option<FrameChoice>) {
    window.frame_choice = choice;
    match choice {
        Some(FrameChoice::All) => {}
        Some(choice) => replace_stacks(window, choice),
        None if window.profile.tables.locations.iter().any(SymbolizedLocation::is_python) => {
            window.script_profile =
                Some(Projection::new(&[&window.profile], FrameChoice::Script).profile(&window.profile));
        }
        None => {}
    }
}

fn replace_stacks(window: &mut Window, choice: FrameChoice) {
    // A timeline also has stacks that neither profile has, such as the samples of a window shown by GPU time.
    let mut timed = BTreeSet::new();
    for timeline in &window.timelines {
        timed.extend(timeline.samples.iter().map(|sample| sample.stack));
        timed.extend(timeline.waits.iter().map(|wait| wait.stack));
    }
    let stacks = timed.into_iter().map(|stack| (stack, Amount::default())).collect();
    let timed = Profile { tables: Arc::clone(&window.profile.tables), stacks };
    let projection = Projection::new(&[&window.profile, &window.blocked, &timed], choice);
    window.profile = projection.profile(&window.profile);
    window.blocked = projection.profile(&window.blocked);
    window.is_python_job &= choice == FrameChoice::Script;
    for timeline in &mut window.timelines {
        for sample in &mut timeline.samples {
            sample.stack = projection.stack(sample.stack);
        }
        for wait in &mut timeline.waits {
            wait.stack = projection.stack(wait.stack);
        }
    }
    window.edit_weighted_stacks(|stack| {
        let Some(projected) = projection.stacks.get(&stack.node) else { return false };
        stack.node = projected.node;
        true
    });
}

/// A call tree that has only the chosen frames, and what has become of each stack in it.
pub struct Projection {
    tables: Arc<StackTables>,
    /// These are by the node in the original tree.
    stacks: HashMap<u32, ProjectedStack>,
}

struct ProjectedStack {
    node: u32,
    /// Whether the frames come from the interpreter, and so are all there even if the native ones are cut short.
    is_from_interpreter: bool,
}

impl Projection {
    /// The profiles must share their tables.
    pub fn new(profiles: &[&Profile], choice: FrameChoice) -> Self {
        let original = &*profiles[0].tables;
        let selector = FrameSelector::new(original);
        let mut nodes: IndexSet<CallTreeNode> = IndexSet::default();
        let mut stacks = HashMap::default();
        for (stack, _) in profiles.iter().flat_map(|profile| &profile.stacks) {
            let locations = match choice {
                FrameChoice::Script => selector.script_locations(stack.node),
                _ => selector.native_locations(stack.node),
            };
            let mut node = CallTreeNode::ROOT;
            let mut is_from_interpreter = false;
            for &location in locations.iter().rev() {
                node = nodes.insert_full(CallTreeNode { caller: node, location }).0 as u32;
                is_from_interpreter |= matches!(
                    selector.locations[location as usize].kind,
                    LocationKind::PythonLine | LocationKind::UnreadPython
                );
            }
            stacks.insert(stack.node, ProjectedStack { node, is_from_interpreter });
        }
        let tables = StackTables {
            frame_choice: choice,
            modules: original.modules.clone(),
            functions: selector.functions,
            locations: selector.locations,
            nodes: nodes.into_iter().collect(),
            thread_names: original.thread_names.clone(),
        };
        Self { tables: Arc::new(tables), stacks }
    }

    pub fn stack(&self, stack: ThreadStack) -> ThreadStack {
        let ProjectedStack { node, is_from_interpreter } = self.stacks[&stack.node];
        ThreadStack { node, is_whole: stack.is_whole || is_from_interpreter, ..stack }
    }

    fn profile(&self, original: &Profile) -> Profile {
        let mut amounts: BTreeMap<ThreadStack, Amount> = BTreeMap::new();
        for (stack, amount) in &original.stacks {
            *amounts.entry(self.stack(*stack)).or_default() += *amount;
        }
        Profile { tables: Arc::clone(&self.tables), stacks: amounts.into_iter().collect() }
    }
}

/// Selects the locations of one stack at a time.
struct FrameSelector<'a> {
    original: &'a StackTables,
    /// These two are the original's, followed by those of the placeholders and the operators.
    functions: Vec<Function>,
    locations: Vec<SymbolizedLocation>,
    /// For each original location, whether it is a script function's.
    is_script: Vec<bool>,
    /// For each original function, the location of the operator that it runs.
    operators: Vec<Option<u32>>,
    native_code: u32,
    script_code: u32,
}

impl<'a> FrameSelector<'a> {
    fn new(original: &'a StackTables) -> Self {
        let (mut functions, mut locations) = (original.functions.clone(), original.locations.clone());
        let mut add_location = |function: Function| {
            locations.push(SymbolizedLocation::of_function(functions.len(), LocationKind::MachineCode));
            functions.push(function);
            locations.len() as u32 - 1
        };
        let [native_code, script_code] =
            [NATIVE_CODE, SCRIPT_CODE].map(|name| add_location(Function::placeholder(name)));
        let mut operators_by_name: HashMap<String, u32> = HashMap::default();
        let mut operators = Vec::with_capacity(original.functions.len());
        for function in &original.functions {
            operators.push(operators::public_name(&function.name).map(|name| {
                let operator = Function {
                    name: name.clone(),
                    module: OPERATOR_MODULE.into(),
                    kind: FunctionKind::Operator,
                };
                *operators_by_name.entry(name).or_insert_with(|| add_location(operator))
            }));
        }
        let scripts = ScriptIndex::new(original).by_function;
        let is_script = |location: &SymbolizedLocation| scripts[location.frames[0].function].is_some();
        let is_script = original.locations.iter().map(is_script).collect();
        Self { original, functions, locations, is_script, operators, native_code, script_code }
    }

    /// Returns the script frames and the operators of a stack, innermost first.
    fn script_locations(&self, node: u32) -> Vec<u32> {
        let has_trampolines = self.original.has_trampolines(node);
        let mut selected = Vec::new();
        let mut has_script = false;
        // A guess matters only once it has led to a selected frame, which Python's lines do not depend on.
        let mut passed_guess = None;
        let mut used_guess = None;
        for index in self.original.location_indices(node) {
            let location = &self.locations[index as usize];
            let earlier = selected.len();
            match location.kind {
                LocationKind::Guess => passed_guess = Some(index),
                LocationKind::Cut(_) => {}
                LocationKind::UnreadPython if has_trampolines || selected.last() == Some(&index) => {}
                _ if self.functions[location.frames[0].function].kind == FunctionKind::GpuWork => {
                    selected.push(index)
                }
                // These say how the time has passed, in whatever language.
                _ if self.is_script[index as usize]
                    || self.functions[location.frames[0].function].is_wait() =>
                {
                    has_script = true;
                    selected.push(index);
                }
                _ => {
                    // An operator has a frame for each layer of the dispatcher that its call passes.
                    for operator in location.frames.iter().filter_map(|frame| self.operators[frame.function])
                    {
                        if selected.last() != Some(&operator) {
                            selected.push(operator);
                        }
                    }
                }
            }
            let is_unwound =
                matches!(location.kind, LocationKind::MachineCode | LocationKind::PythonTrampoline);
            if selected.len() > earlier && is_unwound && used_guess.is_none() {
                used_guess = passed_guess.map(|guess| (earlier, guess));
            }
        }
        if let Some((position, guess)) = used_guess {
            // The leaf is always a function, so the mark goes outward of one that was itself guessed.
            selected.insert(position.max(1), guess);
        }
        if !has_script {
            selected.push(self.native_code);
        }
        selected
    }

    /// Returns the native frames of a stack with its marks of unwinding, innermost first.
    fn native_locations(&self, node: u32) -> Vec<u32> {
        let mut selected = Vec::new();
        for index in self.original.location_indices(node) {
            let location = &self.locations[index as usize];
            let is_native = self.functions[location.frames[0].function].kind == FunctionKind::Native;
            if is_native || !self.is_script[index as usize] {
                selected.push(index);
            } else if selected.is_empty() {
                selected.push(self.script_code);
            }
        }
        selected
    }
}
