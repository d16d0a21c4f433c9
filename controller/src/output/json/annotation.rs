//! The document that `annotate --json` prints.

use std::borrow::Cow;

use perftap_common::recording::WindowNumber;
use serde::Serialize;

use super::functions::SelfAndTotalJson;
use super::schema::SCHEMA;
use crate::analysis::Window;
use crate::analysis::annotation::{Annotation, InstructionListing, SourceListing};
use crate::recording::symbols::source_file::Freshness;

#[derive(Serialize)]
pub struct AnnotationJson<'a> {
    schema: u32,
    session: &'a str,
    windows: Vec<WindowNumber>,
    /// The samples that the filter keeps, of all functions.
    samples: u64,
    function: AnnotatedFunctionJson<'a>,
    sources: Vec<SourceJson<'a>>,
    /// This is null if there are none, and the next field then says why.
    instructions: Option<Vec<InstructionJson<'a>>>,
    why_no_instructions: Option<String>,
    warnings: &'a [String],
}

#[derive(Serialize)]
struct AnnotatedFunctionJson<'a> {
    name: &'a str,
    module: &'a str,
    #[serde(flatten)]
    amounts: SelfAndTotalJson,
    without_line: SelfAndTotalJson,
    in_other_builds: SelfAndTotalJson,
    in_unlisted_code: SelfAndTotalJson,
}

#[derive(Serialize)]
struct SourceJson<'a> {
    /// The path that the debug information or the interpreter has.
    file: &'a str,
    /// The path from which the text was read.
    path: Option<Cow<'a, str>>,
    state: &'static str,
    why_missing: Option<String>,
    lines: Vec<LineJson>,
}

#[derive(Serialize)]
struct LineJson {
    line: u32,
    text: Option<String>,
    #[serde(flatten)]
    amounts: SelfAndTotalJson,
}

#[derive(Serialize)]
struct InstructionJson<'a> {
    address: u64,
    text: &'a str,
    callee: Option<&'a str>,
    file: Option<&'a str>,
    line: Option<u32>,
    /// The functions that are inlined on that line, innermost first.
    inlined: &'a [String],
    inlined_into: Option<&'a str>,
    #[serde(flatten)]
    amounts: SelfAndTotalJson,
}

impl<'a> AnnotationJson<'a> {
    pub fn of(window: &'a Window, annotation: &'a Annotation<'a>) -> Self {
        let samples = annotation.samples;
        let total_weight = samples.profile.weight();
        let amounts = |amounts| SelfAndTotalJson::of(amounts, total_weight);
        let instructions = annotation.instructions.as_ref().map(|listings| {
            listings.iter().flat_map(|listing| InstructionJson::all(listing, total_weight)).collect()
        });
        Self {
            schema: SCHEMA,
            session: &window.session,
            windows: match &window.parts[..] {
                [] => vec![window.number],
                parts => parts.iter().map(|part| part.number).collect(),
            },
            samples: samples.profile.samples(),
            function: AnnotatedFunctionJson {
                name: &samples.function.name,
                module: &samples.function.module,
                amounts: amounts(samples.amounts),
                without_line: amounts(samples.without_line),
                in_other_builds: amounts(samples.in_other_builds),
                in_unlisted_code: amounts(annotation.in_unlisted_code),
            },
            sources: annotation.sources.iter().map(|listing| SourceJson::of(listing, total_weight)).collect(),
            why_no_instructions: annotation.instructions.as_ref().err().map(ToString::to_string),
            instructions: instructions.ok(),
            warnings: &window.warnings,
        }
    }
}

impl<'a> SourceJson<'a> {
    fn of(listing: &'a SourceListing<'a>, total_weight: u64) -> Self {
        let source = listing.source.as_ref().ok();
        let lines = listing.numbers.iter().map(|number| LineJson {
            line: *number,
            text: source.and_then(|source| source.line(*number)),
            amounts: SelfAndTotalJson::of(
                listing.sampled.get(number).copied().unwrap_or_default(),
                total_weight,
            ),
        });
        Self {
            file: listing.file,
            path: source.map(|source| source.path.to_string_lossy()),
            state: match source.map(|source| source.freshness) {
                None => "missing",
                Some(Freshness::SameChecksum) => "same",
                Some(Freshness::NotModifiedLater) if !listing.has_changed => "older",
                Some(Freshness::ModifiedLater) if !listing.has_changed => "newer",
                Some(_) => "changed",
            },
            why_missing: listing.source.as_ref().err().map(|why| format!("{} {why}", listing.file)),
            lines: lines.collect(),
        }
    }
}

impl<'a> InstructionJson<'a> {
    fn all(listing: &'a InstructionListing<'a>, total_weight: u64) -> impl Iterator<Item = Self> {
        listing.instructions.iter().filter(|listed| listed.is_own).map(move |listed| Self {
            address: listed.code.address,
            text: &listed.code.text,
            callee: listed.code.callee.as_deref(),
            file: listed.line.map(|line| &*line.file),
            line: listed.line.map(|line| line.number),
            inlined: listed.inlined,
            inlined_into: listing.inlined_into,
            amounts: SelfAndTotalJson::of(listed.amounts, total_weight),
        })
    }
}
