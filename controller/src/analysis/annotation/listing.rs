//! Puts a function's samples together with its source and its instructions.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::extent;
use super::samples::FunctionSamples;
use crate::analysis::model::{Function, FunctionKind};
use crate::analysis::stack_sums::SelfAndTotal;
use crate::recording::symbols::machine_code::{FunctionCode, Instruction};
use crate::recording::symbols::source_file::{Freshness, NoSource, SourceFile};
use crate::recording::symbols::{NoCode, SourceLine};

pub struct Annotation<'a> {
    pub samples: &'a FunctionSamples<'a>,
    pub sources: Vec<SourceListing<'a>>,
    /// There is a listing for each symbol that has some of the function's samples, the hottest first.
    pub instructions: Result<Vec<InstructionListing<'a>>, NoInstructions>,
    /// The samples in symbols that are not listed, although others are.
    pub in_unlisted_code: SelfAndTotal,
}

/// The function's lines in one file.
pub struct SourceListing<'a> {
    /// The path that the debug information or the interpreter has.
    pub file: &'a str,
    pub source: Result<SourceFile, NoSource>,
    pub sampled: &'a BTreeMap<u32, SelfAndTotal>,
    /// The lines that the function spans, in ascending order, or only the sampled ones if there is no source.
    pub numbers: Vec<u32>,
    /// Whether the file is proved not to be the one that the job's code was made from.
    pub has_changed: bool,
}

/// The instructions of one symbol.
pub struct InstructionListing<'a> {
    /// The function that holds the code, if the annotated one is inlined into it.
    pub inlined_into: Option<&'a str>,
    pub instructions: Vec<ListedInstruction<'a>>,
}

pub struct ListedInstruction<'a> {
    pub code: &'a Instruction,
    /// This is false for an instruction of the function that the annotated one is inlined into.
    pub is_own: bool,
    pub amounts: SelfAndTotal,
    /// The line of the annotated function.
    pub line: Option<&'a SourceLine>,
    /// The functions that are inlined on that line, innermost first.
    pub inlined: &'a [String],
}

/// Why there are no instructions.
#[derive(Debug, thiserror::Error)]
pub enum NoInstructions {
    #[error("--no-instructions leaves them out")]
    NotWanted,
    #[error("a Python function has no machine code of its own")]
    Python,
    #[error("it is generated code, of which a recording keeps only the name")]
    Generated,
    #[error("it is in no module")]
    NoModule,
    #[error("{path} {why}")]
    OfModule { path: String, why: NoCode },
}

impl NoInstructions {
    /// Returns the reason for a function that is in no module.
    pub fn without_module(function: &Function) -> Self {
        match function.kind {
            FunctionKind::Python(_) => Self::Python,
            FunctionKind::Jit => Self::Generated,
            _ => Self::NoModule,
        }
    }
}

impl<'a> Annotation<'a> {
    /// `sources` has an entry for each of the files of `samples`.
    pub fn new(
        samples: &'a FunctionSamples<'a>,
        sources: Vec<Result<SourceFile, NoSource>>,
        code: Result<&'a [FunctionCode], NoInstructions>,
    ) -> Self {
        let mut in_unlisted_code = SelfAndTotal::default();
        let instructions = code.map(|symbols| {
            let listings;
            (listings, in_unlisted_code) = list_instructions(samples, symbols);
            listings
        });
        let mut listings = Vec::new();
        for ((file, sampled), source) in samples.files.iter().zip(sources) {
            let mut listing = SourceListing {
                file,
                source,
                sampled,
                numbers: sampled.keys().copied().collect(),
                has_changed: false,
            };
            listing.extend(samples.function, instructions.as_deref().unwrap_or_default());
            listings.push(listing);
        }
        Self { samples, sources: listings, instructions, in_unlisted_code }
    }
}

impl SourceListing<'_> {
    /// Adds the function's lines that have no samples, and checks the source against what is known of the function.
    fn extend(&mut self, function: &Function, instructions: &[InstructionListing<'_>]) {
        let (Ok(source), Some(&first), Some(&last)) =
            (&self.source, self.numbers.first(), self.numbers.last())
        else {
            return;
        };
        let span = match function.python() {
            Some(python) => extent::of_python(source, python, first..=last),
            None => {
                extent::of_native(source, &function.name, self.lines_with_code(first..=last, instructions))
            }
        };
        // A `#line` directive can give a line that the file with the right checksum does not have.
        let is_too_short = last > source.line_count() && source.freshness != Freshness::SameChecksum;
        self.has_changed = source.freshness == Freshness::OtherChecksum
            || is_too_short
            || function.python().is_some_and(|python| extent::has_moved(source, python));
        self.numbers.extend((*span.start()).max(1)..=source.line_count().min(*span.end()));
        self.numbers.sort_unstable();
        self.numbers.dedup();
    }

    /// Extends `sampled` to the lines of the file that have instructions.
    fn lines_with_code(
        &self,
        sampled: RangeInclusive<u32>,
        listings: &[InstructionListing<'_>],
    ) -> RangeInclusive<u32> {
        let (mut first, mut last) = sampled.into_inner();
        for instruction in listings.iter().flat_map(|listing| &listing.instructions) {
            if let Some(line) = instruction.line.filter(|line| line.file == self.file) {
                (first, last) = (first.min(line.number), last.max(line.number));
            }
        }
        first..=last
    }
}

/// Returns the listings, and the samples that are in none of them.
fn list_instructions<'a>(
    samples: &FunctionSamples<'a>,
    symbols: &'a [FunctionCode],
) -> (Vec<InstructionListing<'a>>, SelfAndTotal) {
    let all = symbols.iter().flat_map(|symbol| &symbol.instructions);
    let ends_by_start: BTreeMap<_, _> = all.map(|code| (code.offsets.start, code.offsets.end)).collect();
    // The offset of a caller is that of the last byte of its call.
    let mut by_start = samples.sum_by(|frame| {
        let offset = frame.location.address?.offset;
        let covering = ends_by_start.range(..=offset).next_back().filter(|(_, end)| offset < **end);
        Some(covering.map(|(start, _)| *start))
    });

    let name = &samples.function.name;
    let mut listings = Vec::new();
    for symbol in symbols {
        let mut listing = InstructionListing { inlined_into: None, instructions: Vec::new() };
        for code in &symbol.instructions {
            let functions = &code.info.functions;
            let depth = functions.iter().position(|function| function == name);
            if depth.is_some() {
                listing.inlined_into = functions.last().filter(|host| *host != name).map(String::as_str);
            }
            let amounts = by_start.remove(&Some(code.offsets.start));
            let line = match depth {
                None => None,
                Some(0) => code.info.line.as_ref(),
                Some(depth) => code.info.caller_lines.get(depth - 1).and_then(Option::as_ref),
            };
            listing.instructions.push(ListedInstruction {
                code,
                is_own: depth.is_some() || amounts.is_some(),
                amounts: amounts.unwrap_or_default(),
                line,
                inlined: &functions[..depth.unwrap_or(0)],
            });
        }
        listings.push(listing);
    }
    (listings, by_start.remove(&None).unwrap_or_default())
}
