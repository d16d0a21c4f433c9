//! What `run`, `attach` and `record` share: a new session's settings, and starting processes.

use std::ffi::{CString, OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail};
use perftap_agent::probe;
use perftap_common::control::Session;
use perftap_common::name::{BadName, Segment, SessionName};
use perftap_common::private;
use perftap_common::process::Pid;
use perftap_common::recording::directory;
use perftap_common::settings::{self, Settings, Variables};
use perftap_common::spec::Changes;

use crate::cli::arguments::{Setup, Which};
use crate::recording::symbols;
use crate::session::measure_options::What;
use crate::session::{find, libpfm};
use crate::support::failure::Failure;
use crate::support::{console, shared_library};

/// What an outside agent prints when controllers can reach it.
pub const READY: &str = "ready";

const NVTX_TOOL: &str = "NVTX_INJECTION64_PATH";

/// A session's settings, both as an agent uses them and as its environment carries them.
pub struct Plan {
    pub variables: Variables,
    pub settings: Settings,
    has_chosen_output: bool,
}

impl Plan {
    pub fn new(
        which: &Which,
        setup: &Setup,
        forward: Option<&Segment>,
        what: &What,
        fallback: SessionName,
    ) -> Result<Self, Failure> {
        let usage = |error: BadName| Failure::Usage(error.to_string());
        let mut variables = find::variables(which);
        forward.iter().for_each(|segment| variables.set(settings::FORWARD, segment.to_string()));
        let name = variables.session().map_err(usage)?.unwrap_or(fallback);
        variables.set_session(name.as_str());
        variables.remove(settings::LAUNCH);
        variables.set(settings::SECCOMP, probe::harmless_filters());
        if variables.get(settings::EVENTS).is_none() && !what.has_events() {
            // Read here, where the CPU maker's names are known.
            let mut notices = Vec::new();
            let sets = variables.amd_counters(&libpfm::catalog(), &mut notices);
            notices.iter().for_each(|notice| console::tell(notice));
            variables.set_changes(&Changes { sets, ..Changes::default() });
        }
        let inherited = Settings::new(name.clone(), &variables).map_err(usage)?.defaults;
        variables.set_changes(&what.changes(&inherited)?);
        for (variable, interval) in [(settings::POLL, setup.poll), (settings::FLUSH, setup.flush)] {
            interval
                .into_iter()
                .for_each(|interval| variables.set(variable, interval.as_secs_f64().to_string()));
        }
        setup.output.iter().for_each(|output| variables.set(settings::OUTPUT, output));
        let settings = Settings { notices: Vec::new(), ..Settings::new(name, &variables).map_err(usage)? };
        if let Some(fault) = settings.faults.first() {
            return Err(Failure::Usage(fault.clone()));
        }
        let mut plan =
            Self { has_chosen_output: variables.get(settings::OUTPUT).is_some(), variables, settings };
        plan.set_output(plan.settings.output.clone());
        symbols::kernel::prepare();
        plan.settings.log.iter().for_each(|log| plan.variables.set(settings::LOG, log));
        Ok(plan)
    }

    pub fn set_output(&mut self, output: PathBuf) {
        self.variables.set(settings::OUTPUT, &output);
        self.settings.output = output;
    }

    /// Makes sure that windows will have somewhere to go. In a session that is already live they go
    /// where its first process said.
    pub fn check_output(&mut self) -> Result<()> {
        if let Some(session) = Session::read(&self.settings.segment).ok().filter(Session::is_live) {
            let first = &session.wanted.session;
            if (self.has_chosen_output && first.output() != self.settings.output)
                || first.defaults != self.settings.defaults
            {
                let (name, output) = (session.name(), first.output().display());
                console::tell(&format!(
                    "joining session {name}, which keeps its own settings and records in {output}"
                ));
            }
            self.set_output(first.output().into());
            return Ok(());
        }
        let output = &self.settings.output;
        // The default directory appears with the first window, so a job that is never measured leaves none.
        let created = if self.has_chosen_output { private::create_directories(output) } else { Ok(()) };
        let nearest = || output.ancestors().find(|path| path.exists()).unwrap_or(Path::new("/"));
        let trial = created.and_then(|()| {
            let trial = nearest().join(format!(".perftap-trial-{}", Pid::current()));
            std::fs::create_dir(&trial).and_then(|()| std::fs::remove_dir(&trial))
        });
        trial.map_err(|error| anyhow!(directory::explain(output, &error)))
    }

    /// This process's environment with our variables, and with `library` alone of ours preloaded.
    pub fn environment(&self, library: Option<&Path>) -> Vec<(OsString, OsString)> {
        let mut environment: Vec<_> = std::env::vars_os().collect();
        environment.retain(|(name, _)| !Variables::includes(name));
        let theirs =
            environment.iter().position(|(name, _)| name == "LD_PRELOAD").map(|at| environment.remove(at).1);
        let entries = theirs.iter().flat_map(|list| list.as_bytes().split(|byte| b": ".contains(byte)));
        // Ours goes last, so that the user's libraries keep their place before libc and before us.
        let mut preloads: Vec<&[u8]> = entries
            .filter(|entry| {
                !entry.is_empty() && !shared_library::is_ours(Path::new(OsStr::from_bytes(entry)))
            })
            .collect();
        preloads.extend(library.map(|library| library.as_os_str().as_bytes()));
        environment.extend(
            (!preloads.is_empty()).then(|| ("LD_PRELOAD".into(), OsString::from_vec(preloads.join(&b':')))),
        );
        send_nvtx_to(library, &mut environment);
        environment.extend(self.variables.0.iter().cloned());
        environment
    }

    /// Starts an agent for `target`, or for no job, in a process that is nobody's child, and waits until it is ready.
    pub fn start_outside_agent(&self, target: Option<Pid>) -> Result<()> {
        let (answer, to_us) = io::pipe()?;
        let mut agent = Command::new("/proc/self/exe");
        agent
            .arg0("perftap")
            .arg("agent")
            .args(target.map(|pid| pid.to_string()))
            .env_clear()
            .envs(self.variables.0.iter().cloned());
        let spawned = agent.stdin(Stdio::null()).stdout(to_us).stderr(Stdio::null()).current_dir("/").spawn();
        drop(agent);
        // It forks and leaves at once. If SIGCHLD is ignored there is nothing to wait for.
        let _ = spawned.context("cannot start the agent's process")?.wait();
        match io::read_to_string(answer)?.as_str() {
            READY => Ok(()),
            "" => {
                bail!("the agent's process ended before it was ready; set PERFTAP_LOG to a file to see why")
            }
            refusal => bail!("{refusal}"),
        }
    }
}

/// Becomes `command`, and returns only if that fails. Unlike the standard library's `exec`, this
/// leaves the disposition of SIGPIPE alone.
pub fn exec(command: &[OsString], environment: impl IntoIterator<Item = (OsString, OsString)>) -> Failure {
    // What the kernel gave us holds no NUL.
    let text = |bytes: Vec<u8>| CString::new(bytes).unwrap_or_default();
    let arguments: Vec<CString> = command.iter().map(|argument| text(argument.as_bytes().into())).collect();
    let entry =
        |(name, value): (OsString, OsString)| text([name.as_bytes(), b"=", value.as_bytes()].concat());
    let environment: Vec<CString> = environment.into_iter().map(entry).collect();
    let Err(errno) = nix::unistd::execvpe(&arguments[0], &arguments, &environment);
    let message = format!("cannot run {}: {}", command[0].display(), errno.desc());
    match errno {
        nix::Error::ENOENT => Failure::NotFound(message + "; check its #! line, or the loader that it names"),
        _ => Failure::NotExecutable(message),
    }
}

/// A vendor's tool that is set up to receive NVTX's calls keeps them.
pub fn send_nvtx_to(library: Option<&Path>, environment: &mut Vec<(OsString, OsString)>) {
    environment.retain(|(name, tool)| {
        name != NVTX_TOOL || !(tool.is_empty() || shared_library::is_ours(tool.as_ref()))
    });
    if environment.iter().all(|(name, _)| name != NVTX_TOOL) {
        environment.extend(library.map(|library| (NVTX_TOOL.into(), library.into())));
    }
}
