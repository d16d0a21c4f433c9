//! The verbs `completions` and `man`, which generate their output from the definition of the command line.

use std::path::Path;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::arguments::Cli;
use crate::support::console;
use crate::support::failure::{ExitStatus, Outcome};

pub fn completions(shell: Shell) -> Outcome {
    let all = Cli::command();
    // The generator would offer the hidden verbs too.
    let verbs = all.get_subcommands().filter(|verb| !verb.is_hide_set()).cloned();
    let mut public = clap::Command::new("perftap").version(env!("CARGO_PKG_VERSION")).subcommands(verbs);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public, "perftap", &mut script);
    console::emit(|out| out.write_all(&script))?;
    Ok(ExitStatus::SUCCESS)
}

pub fn man(directory: &Path) -> Outcome {
    let shown = directory.display();
    let written =
        std::fs::create_dir_all(directory).and_then(|()| clap_mangen::generate_to(Cli::command(), directory));
    written.with_context(|| format!("cannot write in {shown}; name a directory of your own"))?;
    console::tell(&format!("wrote perftap.1, and a page for each verb, in {shown}"));
    Ok(ExitStatus::SUCCESS)
}
