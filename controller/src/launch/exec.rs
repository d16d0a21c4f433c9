//! Builds the environment of a job, and executes it.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use perftap_common::settings::Variables;

use crate::support::failure::Failure;
use crate::support::shared_library;

const LD_PRELOAD: &str = "LD_PRELOAD";

/// The variable that names the library to which NVTX sends its calls.
const NVTX_TOOL: &str = "NVTX_INJECTION64_PATH";

/// The environment variables of a job, as names and values.
pub struct Environment(Vec<(OsString, OsString)>);

impl Environment {
    /// Returns the environment of this process, unchanged.
    pub fn inherited() -> Self {
        Self(std::env::vars_os().collect())
    }

    /// Returns the environment of this process, with `variables` in place of perftap's own. `library` is
    /// the only copy of perftap's library that it preloads.
    pub fn for_session(variables: &Variables, library: Option<&Path>) -> Self {
        let mut environment = Self::inherited();
        environment.0.retain(|(name, _)| !Variables::includes(name));
        environment.preload(library);
        environment.send_nvtx_to(library);
        environment.0.extend(variables.0.iter().cloned());
        environment
    }

    /// Sets each of these variables, in place of any value that it has.
    pub fn extend(&mut self, variables: &[(&str, OsString)]) {
        for (name, value) in variables {
            self.0.retain(|(other, _)| other != name);
            self.0.push((name.into(), value.clone()));
        }
    }

    fn preload(&mut self, library: Option<&Path>) {
        let position = self.0.iter().position(|(name, _)| name == LD_PRELOAD);
        let inherited = position.map(|position| self.0.remove(position).1).unwrap_or_default();
        let mut entries: Vec<&[u8]> = inherited.as_bytes().split(|byte| b": ".contains(byte)).collect();
        entries
            .retain(|entry| !entry.is_empty() && !shared_library::is_ours(OsStr::from_bytes(entry).as_ref()));
        // perftap's library goes last, so that the user's libraries stay ahead of both it and libc.
        entries.extend(library.map(|library| library.as_os_str().as_bytes()));
        if !entries.is_empty() {
            self.0.push((LD_PRELOAD.into(), OsString::from_vec(entries.join(&b':'))));
        }
    }

    /// Makes `library` the receiver of NVTX's calls, unless another vendor's tool is set up for them.
    pub fn send_nvtx_to(&mut self, library: Option<&Path>) {
        let is_other_tool = |tool: &OsString| !tool.is_empty() && !shared_library::is_ours(tool.as_ref());
        self.0.retain(|(name, tool)| name != NVTX_TOOL || is_other_tool(tool));
        if let Some(library) = library
            && self.0.iter().all(|(name, _)| name != NVTX_TOOL)
        {
            self.0.push((NVTX_TOOL.into(), library.into()));
        }
    }
}

/// Replaces this process with `command`, and returns only if that fails.
///
/// The standard library's `exec` would reset the disposition of SIGPIPE, which the job must inherit.
pub fn exec(command: &[OsString], environment: &Environment) -> Failure {
    // Arguments and variables came from the kernel as C strings, so they contain no NUL.
    let c_string = |bytes: Vec<u8>| CString::new(bytes).unwrap_or_default();
    let arguments: Vec<CString> =
        command.iter().map(|argument| c_string(argument.as_bytes().into())).collect();
    let mut variables = Vec::new();
    for (name, value) in &environment.0 {
        variables.push(c_string([name.as_bytes(), b"=", value.as_bytes()].concat()));
    }
    let Err(errno) = nix::unistd::execvpe(&arguments[0], &arguments, &variables);
    let message = format!("cannot run {}: {}", command[0].display(), errno.desc());
    match errno {
        nix::Error::ENOENT => Failure::NotFound(message + "; check its #! line, or the loader that it names"),
        _ => Failure::NotExecutable(message),
    }
}
