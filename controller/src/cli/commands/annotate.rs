//! The verb `annotate`.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};

use super::selection::load_selected;
use crate::analysis::Window;
use crate::analysis::annotation::{self, Annotation, FunctionSamples, NoInstructions};
use crate::analysis::hotness::Hotness;
use crate::cli::arguments::AnnotateArgs;
use crate::cli::print;
use crate::output::json::AnnotationJson;
use crate::output::text;
use crate::recording::read::ReadOptions;
use crate::recording::symbols::machine_code::{self, ModuleCode};
use crate::recording::symbols::source_file::{self, NoSource, SourceFile};
use crate::support::console;
use crate::support::failure::{Failure, Outcome};

/// An error lists this many of the functions that a name can mean.
const MAX_CANDIDATES: usize = 20;

pub fn annotate(mut args: AnnotateArgs) -> Outcome {
    let name = take_function(&mut args)?;
    if let Some(directory) = args.source_directories.iter().find(|directory| !directory.is_dir()) {
        bail!(Failure::usage(format!("--source-dir needs a directory, and {} is none", directory.display())));
    }
    let recording = args.selection.find_directory()?;
    args.selection.directory = Some(recording.clone());
    let options = ReadOptions { filter: args.selection.filter.filter(), ..ReadOptions::default() };
    let windows = load_selected(&args.selection, &options)?;
    let (window, function) = choose_function(&windows, &name, args.module.as_deref())?;

    let samples = FunctionSamples::of(&window.profile, function);
    let code =
        samples.module.map(|module| machine_code::read_code(&module.key, &samples.offsets(), &recording));
    let sources = read_sources(window, &samples, code.as_ref(), &args);
    let functions = match code.as_ref().zip(samples.module) {
        _ if args.no_instructions => Err(NoInstructions::NotWanted),
        Some((code, module)) => code
            .functions
            .as_deref()
            .map_err(|why| NoInstructions::OfModule { path: module.path.clone(), why: *why }),
        None => Err(NoInstructions::without_module(samples.function)),
    };
    let annotation = Annotation::new(&samples, sources, functions);
    if args.format.json {
        console::emit_json(&AnnotationJson::of(window, &annotation))?;
    } else {
        let style = print::style();
        let sections = text::annotation::render(&annotation, (!args.all).then_some(args.top), style);
        console::emit_text(&text::summary::render_sections(window, sections, style))?;
    }
    Ok(print::damage(&windows))
}

/// Returns the name of the function. If there is only one operand, clap has taken it for the directory.
fn take_function(args: &mut AnnotateArgs) -> Result<String, Failure> {
    let only_operand = || Some(args.selection.directory.take()?.to_string_lossy().into_owned());
    match args.function.take().or_else(only_operand) {
        Some(name) if !name.trim().is_empty() => Ok(name),
        _ => {
            Err(Failure::usage("name a function, as in `perftap annotate main`; `perftap report` lists them"))
        }
    }
}

/// Returns the latest of the windows that has a function of that name, and the function's index in it.
fn choose_function<'a>(
    windows: &'a [Window],
    name: &str,
    module: Option<&str>,
) -> Result<(&'a Window, usize)> {
    let module = module.map(|path| path.rsplit('/').next().unwrap_or(path));
    for window in windows.iter().rev() {
        let candidates = annotation::find_candidates(&window.profile, name, module);
        if !candidates.is_empty() && windows.len() > 1 {
            console::tell(&format!("this is window {}; -w chooses another", window.number));
        }
        match &candidates[..] {
            [] => {}
            [only] => return Ok((window, only.index)),
            _ => return Err(list_candidates(window, name, &candidates)),
        }
    }
    if Path::new(name).is_dir() {
        bail!(Failure::usage(format!(
            "name a function after the directory, as in `perftap annotate {name} main`"
        )));
    }
    let place = module.map(|module| format!(" of {module}")).unwrap_or_default();
    bail!(
        "no sample is in a function{place} with {name:?} in its name; \
         `perftap report --sort total --top 100` lists those that have some"
    )
}

/// Tells of the functions that a name can mean, and returns the error to end with.
fn list_candidates(window: &Window, name: &str, candidates: &[Hotness<'_>]) -> anyhow::Error {
    let listed = &candidates[..candidates.len().min(MAX_CANDIDATES)];
    for line in text::annotation::render_candidates(listed, window.profile.share_formatter()) {
        console::tell(&line);
    }
    anyhow::anyhow!(
        "{name:?} can mean {} functions; give the whole name of one or a part that only it has, or give --module",
        candidates.len()
    )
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
