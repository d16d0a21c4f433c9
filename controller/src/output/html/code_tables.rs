//! The page's tables of functions, lines and modules.
//!
//! Each step is summed by the code that sums a text report. Only the lines of native code are summed here, for all
//! steps at once, since they are too many to look up again in each.

use std::cmp::Reverse;
use std::hash::Hash;
use std::mem;

use foldhash::HashMap;
use rayon::prelude::*;

use super::function_table::FunctionTable;
use super::steps::{ByStep, Steps};
use super::table::{Column, Format, Row, Table};
use super::timed_profile::TimedProfile;
use crate::analysis::calls::{self, SampledLine};
use crate::analysis::{FunctionKind, LocationKind, Profile, StackFrame, hotness, scripts};
use crate::output::stacks::FastIndexSet;
use crate::output::text::names::{fit_name, fit_python_line};
use crate::recording::symbols::SourceLine;

const NAME_WIDTH: usize = 60;

const SELF_AND_TOTAL: [Column; 2] =
    [Column::timed("self", Format::Share), Column::timed("total", Format::Share)];

/// Makes the tables of one profile.
pub struct CodeTables<'a, 't> {
    timed: &'t TimedProfile<'a>,
    profile: &'a Profile,
    by_step: Vec<Profile>,
    weight: ByStep,
    /// The page's number for each of the profile's functions.
    numbers: Vec<u32>,
}

impl<'a, 't> CodeTables<'a, 't> {
    pub fn new(timed: &'t TimedProfile<'a>, steps: Steps, functions: &mut FunctionTable<'a>) -> Self {
        let numbers = functions.intern_all(&timed.profile.tables);
        Self { timed, profile: timed.profile, by_step: timed.split(steps), weight: timed.weight(), numbers }
    }

    /// Ranks functions by their own machine code, which includes what is inlined into it.
    pub fn functions(&self) -> Table {
        let tables = &self.profile.tables;
        let mut has_own_code = vec![false; tables.functions.len()];
        for location in 0..tables.locations.len() {
            has_own_code[tables.own_function(location as u32)] = true;
        }
        let mut amounts = self.sum_functions();
        let mut hottest = hotness::by_function(self.profile);
        hottest.sort_by_key(|hotness| Reverse(hotness.own_code.weight));
        let rows = hottest.into_iter().map(|hotness| Row {
            function: Some(self.numbers[hotness.index]),
            label: None,
            remark: match hotness.mostly_in {
                Some(inlined) => Some(format!("mostly in inlined {}", fit_name(inlined, NAME_WIDTH))),
                None => (!has_own_code[hotness.index]).then(|| "inlined".into()),
            },
            texts: vec![hotness.function.module.clone()],
            amounts: take_amounts(&mut amounts, &hotness.index),
        });
        Table {
            note: "A function's self includes the code that is inlined into it.",
            ..self.table("hottest", "Hottest functions", &["function", "module"], rows.collect())
        }
    }

    pub fn operators(&self) -> Table {
        let mut hottest = hotness::by_function(self.profile);
        hottest.retain(|hotness| hotness.function.kind == FunctionKind::Operator);
        hottest.sort_by_key(|hotness| Reverse(hotness.own_code.weight));
        let mut amounts = self.sum_functions();
        let rows = hottest.into_iter().map(|hotness| Row {
            function: Some(self.numbers[hotness.index]),
            amounts: take_amounts(&mut amounts, &hotness.index),
            ..Row::default()
        });
        self.table("operators", "Hottest operators", &["operator"], rows.collect())
    }

    pub fn scripts(&self, functions: &mut FunctionTable<'a>) -> Table {
        let hottest = scripts::functions(self.profile);
        if hottest.is_empty() {
            return Table::default();
        }
        let mut amounts = self.sum_steps(|profile| {
            let scripts = scripts::functions(profile).into_iter();
            scripts.map(|script| (script.name, [script.own.weight, script.total.weight])).collect()
        });
        let rows = hottest.into_iter().map(|script| Row {
            function: Some(functions.intern(script.symbol)),
            label: script.name.file.map(|_| script.name.name.into()),
            remark: None,
            texts: vec![match script.name.file {
                Some(file) => fit_python_line(file, script.name.line, NAME_WIDTH),
                None => script.symbol.module.clone(),
            }],
            amounts: take_amounts(&mut amounts, &script.name),
        });
        Table {
            note: "A function's self includes the native code that it calls.",
            ..self.table("scripts", "Hottest script functions", &["function", "file"], rows.collect())
        }
    }

    pub fn script_lines(&self) -> Table {
        let mut amounts = self.sum_steps(|profile| {
            let lines = calls::by_script_line(profile).into_iter();
            lines.map(|line| (line.line, [line.own.weight, line.total.weight])).collect()
        });
        let lines = calls::by_script_line(self.profile).into_iter();
        let rows = lines.map(|line| self.line_row(line.line, take_amounts(&mut amounts, &line.line)));
        self.table("script-lines", "Hottest script lines", &["function", "line"], rows.collect())
    }

    /// Ranks the lines of the functions that hold the machine code, which are charged with what is inlined there.
    pub fn lines(&self) -> Table {
        let rows = self.native_lines(|frames| frames.len() == 1);
        Table {
            note: "Of code with debug information. Self includes what is inlined there.",
            ..self.table("lines", "Hottest lines", &["function", "line"], rows)
        }
    }

    pub fn inlined_lines(&self) -> Table {
        let rows = self.native_lines(|frames| frames.len() > 1);
        self.table("inlined-lines", "Hottest lines of inlined code", &["function", "line"], rows)
    }

    /// Ranks the lines of the function with that index.
    pub fn lines_of(&self, index: usize) -> Table {
        let function = &self.profile.tables.functions[index];
        let mut rows = match function.python() {
            Some(_) => self.script_lines().rows,
            None => self.native_lines(|frames| frames[0].function == index),
        };
        rows.retain(|row| row.function == Some(self.numbers[index]));
        let title = format!("Lines of {}", fit_name(function, NAME_WIDTH));
        self.table("own-lines", &title, &["function", "line"], rows)
    }

    /// Returns a row for each line that a wanted frame is at. `is_wanted` gets the frame, followed by those that it
    /// is inlined into. A sample is the own of the first such line of its innermost instruction.
    fn native_lines(&self, is_wanted: impl Fn(&[StackFrame]) -> bool) -> Vec<Row> {
        let tables = &*self.profile.tables;
        let mut lines = FastIndexSet::default();
        let mut lines_by_location = vec![Vec::new(); tables.locations.len()];
        for (location, indexes) in tables.locations.iter().zip(&mut lines_by_location) {
            let source_lines = [&location.line].into_iter().chain(&location.caller_lines);
            for (depth, line) in source_lines.take(location.frames.len()).enumerate() {
                if let Some(SourceLine { file, number }) = line
                    && location.kind == LocationKind::MachineCode
                    && is_wanted(&location.frames[depth..])
                {
                    let function = location.frames[depth].function;
                    indexes.push(lines.insert_full(SampledLine { file, number: *number, function }).0);
                }
            }
        }
        if lines.is_empty() {
            return Vec::new();
        }
        let mut amounts = vec![[ByStep::default(), ByStep::default()]; lines.len()];
        let mut last_counted_stack = vec![usize::MAX; lines.len()];
        for (stack_index, (stack, weights)) in self.timed.stacks().enumerate() {
            for (depth, location) in tables.location_indices(stack.node).enumerate() {
                for (position, &line) in lines_by_location[location as usize].iter().enumerate() {
                    let [own, total] = &mut amounts[line];
                    if depth == 0 && position == 0 {
                        own.add_all(weights);
                    }
                    if mem::replace(&mut last_counted_stack[line], stack_index) != stack_index {
                        total.add_all(weights);
                    }
                }
            }
        }
        let mut rows =
            Vec::from_iter(lines.into_iter().zip(amounts).filter(|(_, [_, total])| total.total() > 0));
        rows.sort_by_cached_key(|(line, [own, total])| (Reverse((own.total(), total.total())), *line));
        rows.into_iter().map(|(line, amounts)| self.line_row(line, amounts.map(Some).into())).collect()
    }

    pub fn modules(&self) -> Table {
        let mut amounts = self.sum_steps(|profile| {
            calls::by_module(profile).into_iter().map(|(module, amount)| (module, [amount.weight])).collect()
        });
        let rows = calls::by_module(self.profile).into_iter().map(|(module, _)| Row {
            texts: vec![module.into()],
            amounts: take_amounts(&mut amounts, &module),
            ..Row::default()
        });
        let table = self.table("by-module", "By module", &["module"], rows.collect());
        Table { columns: SELF_AND_TOTAL[..1].into(), ..table }
    }

    fn line_row(&self, line: SampledLine<'_>, amounts: Vec<Option<ByStep>>) -> Row {
        let python = self.profile.tables.functions[line.function].python();
        Row {
            function: Some(self.numbers[line.function]),
            label: python.map(|python| python.name.clone()),
            remark: None,
            texts: vec![fit_python_line(line.file, Some(line.number), NAME_WIDTH)],
            amounts,
        }
    }

    fn table(
        &self,
        id: &'static str,
        title: &str,
        headings: &'static [&'static str],
        rows: Vec<Row>,
    ) -> Table {
        let (columns, whole) = (SELF_AND_TOTAL.into(), self.weight.clone());
        Table { id, title: title.into(), headings, columns, rows, whole, ..Table::default() }
    }

    fn sum_functions(&self) -> HashMap<usize, [ByStep; 2]> {
        self.sum_steps(|profile| {
            let functions = hotness::by_function(profile).into_iter();
            functions
                .map(|hotness| (hotness.index, [hotness.own_code.weight, hotness.total.weight]))
                .collect()
        })
    }

    /// Collects the weights that `rows_of` finds for each key in the profile of each step.
    fn sum_steps<'s, Key: Hash + Eq + Send, const N: usize>(
        &'s self,
        rows_of: impl Fn(&'s Profile) -> Vec<(Key, [u64; N])> + Sync,
    ) -> HashMap<Key, [ByStep; N]> {
        let rows_by_step: Vec<_> = self.by_step.par_iter().map(&rows_of).collect();
        let mut sums = HashMap::default();
        for (step, rows) in (0..).zip(rows_by_step) {
            for (key, weights) in rows {
                let columns: &mut [ByStep; N] =
                    sums.entry(key).or_insert_with(|| std::array::from_fn(|_| ByStep::default()));
                for (column, weight) in columns.iter_mut().zip(weights) {
                    column.add(step, weight);
                }
            }
        }
        sums
    }
}

fn take_amounts<Key: Hash + Eq, const N: usize>(
    amounts: &mut HashMap<Key, [ByStep; N]>,
    key: &Key,
) -> Vec<Option<ByStep>> {
    amounts.remove(key).map_or_else(|| vec![Some(ByStep::default()); N], |columns| columns.map(Some).into())
}
