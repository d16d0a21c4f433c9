//! The verb `annotate`.

use std::slice;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};

use super::selection::Selection;
use crate::analysis::annotation::{self, Annotation, FunctionSamples, NoInstructions};
use crate::analysis::{Profile, Window};
use crate::cli::arguments::AnnotateArgs;
use crate::cli::print;
use crate::load;
use crate::output::json::AnnotationJson;
use crate::output::text;
use crate::recording::read::ReadOptions;
use crate::recording::symbols::machine_code::{self, ModuleCode};
use crate::recording::symbols::source_file::{self, NoSource, SourceFile};
use crate::session::recording_directory::has_windows;
use crate::support::console;
use crate::support::failure::{Failure, Outcome};

/// Of the functions that a name can mean, this many are listed.
const MAX_CANDIDATES: usize = 20;

/// The hottest of them is taken if it has this many times the samples of the next, as a script's `main` has beside
/// that of Python's `site` module.
const MIN_DOMINANCE: u64 = 10;

pub fn annotate(mut args: AnnotateArgs) -> Outcome {
    let name = take_function(&mut args)?;
    if let Some(directory) = args.source_directories.iter().find(|directory| !directory.is_dir()) {
        bail!(Failure::usage(format!("--source-dir needs a directory, and {} is none", directory.display())));
    }
    let Selection { directory: recording, numbers, .. } = Selection::of(&args.selection)?;
    let options = ReadOptions { filter: args.selection.filter.filter(), ..ReadOptions::default() };
    // A single line has few samples, so several windows are always read as one.
    let window = &load::load_merged(&recording, &numbers, &options)?;
    let function = choose_function(&window.profile, &name, args.module.as_deref())?;

    let samples = FunctionSamples::of(&window.profile, function);
    let code =
        samples.module.map(|module| machine_code::read_code(&module.key, &samples.offsets(), &recording));
    let sources = read_sources(window, &samples, code.as_ref(), &args);
    let functions = match code.as_ref().zip(samples.module) {
        Some((code, module)) => code
            .functions
            .as_deref()
            .map_err(|why| NoInstructions::OfModule { path: module.path.clone(), why: *why }),
        None => Err(NoInstructions::without_module(samples.function)),
    };
    // The instructions say which lines the function spans, so they are read even if they are not wanted.
    let mut annotation = Annotation::new(&samples, sources, functions);
    if args.no_instructions {
        annotation.instructions = Err(NoInstructions::NotWanted);
    }
    if args.format.json {
        console::emit_json(&AnnotationJson::of(window, &annotation))?;
    } else {
        let style = print::style();
        let sections = text::annotation::render(&annotation, (!args.all).then_some(args.top), style);
        console::emit_text(&text::summary::render_sections(window, sections, style))?;
    }
    Ok(print::damage(slice::from_ref(window)))
}

/// Returns the name of the function. If there is only one operand, clap has taken it for the directory.
fn take_function(args: &mut AnnotateArgs) -> Result<String, Failure> {
    let only_operand = || {
        let operand = args.selection.directory.take_if(|operand| !has_windows(operand))?;
        Some(operand.to_string_lossy().into_owned())
    };
    match args.function.take().or_else(only_operand) {
        Some(name) if !name.trim().is_empty() => Ok(name),
        _ => Err(Failure::usage(
            "name a function, as in `perftap annotate DIR main`; `perftap report` lists them",
        )),
    }
}

/// Returns the index of the function that `name` means. If it can mean several, this lists them.
fn choose_function(profile: &Profile, name: &str, module: Option<&str>) -> Result<usize> {
    let module = module.map(|path| path.rsplit('/').next().unwrap_or(path));
    let candidates = annotation::find_candidates(profile, name, module);
    let Some((hottest, others)) = candidates.split_first() else {
        let place = module.map(|module| format!(" of {module}")).unwrap_or_default();
        bail!(
            "no sample is in a function{place} with {name:?} in its name; \
             `perftap report --sort total --top 100` lists those that have some"
        );
    };
    let Some(second) = others.first() else { return Ok(hottest.index) };
    let listed = &candidates[..candidates.len().min(MAX_CANDIDATES)];
    for line in text::annotation::render_candidates(listed, profile.share_formatter()) {
        console::tell(&line);
    }
    let ambiguity = format!("{name:?} can mean {} functions", candidates.len());
    if hottest.total.weight / MIN_DOMINANCE < second.total.weight {
        bail!("{ambiguity}; give the whole name of one or a part that only it has, or give --module");
    }
    console::tell(&format!("{ambiguity}; taking the first, which has by far the most samples"));
    Ok(hottest.index)
}

fn read_sources(
    window: &Window,
    samples: &FunctionSamples<'_>,
    code: Option<&ModuleCode>,
    args: &AnnotateArgs,
) -> Vec<Result<SourceFile, NoSource>> {
    // A module that was copied after the window has a later time than its build.
    let started =
        window.start_unix_ns.map(|start_ns| SystemTime::UNIX_EPOCH + Duration::from_nanos(start_ns));
    let compiled_by = started.into_iter().chain(code.and_then(|code| code.modified)).min();
    let mut sources = Vec::new();
    for (file, _) in &samples.files {
        let origin = code.and_then(|code| code.sources.get(*file));
        sources.push(source_file::find_source(file, origin, &args.source_directories, compiled_by));
    }
    sources
}
