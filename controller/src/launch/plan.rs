//! Works out the settings of a new session, from the options and the environment.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use perftap_agent::probe;
use perftap_common::control::Session;
use perftap_common::name::{Segment, SessionName};
use perftap_common::private;
use perftap_common::process::Pid;
use perftap_common::recording::directory;
use perftap_common::settings::{self, Settings, Variables};
use perftap_common::spec::SpecChanges;

use super::{gpu, program};
use crate::recording::symbols;
use crate::session::find::SessionSelector;
use crate::session::libpfm;
use crate::session::options::MeasureOptions;
use crate::support::console;
use crate::support::failure::Failure;

/// The options that are fixed when a session begins.
pub struct LaunchOptions {
    pub selector: SessionSelector,
    /// The directory to record in.
    pub output: Option<PathBuf>,
    /// How often the agent reads the command word.
    pub poll: Option<Duration>,
    /// How often the agent reads the counters and writes out an open window.
    pub flush: Option<Duration>,
    /// The segment of an agent of AMD's, to which the session's agents send each command on.
    pub forward_to: Option<Segment>,
    /// What the session's windows measure by default.
    pub measure: MeasureOptions,
}

/// The settings of a new session.
pub struct LaunchPlan {
    /// The settings as an agent uses them.
    pub settings: Settings,
    /// The same settings as the environment carries them to an agent.
    pub variables: Variables,
    /// The variables that have the job's GPU runtimes load perftap's tracers.
    pub gpu_variables: Vec<(&'static str, OsString)>,
    /// Whether the user has named the output directory.
    has_chosen_output: bool,
}

impl LaunchPlan {
    /// Checks the options. The session is called `default_name` if nothing else names it.
    pub fn new(options: &LaunchOptions, default_name: SessionName) -> Result<Self, Failure> {
        let mut variables = options.selector.variables();
        if let Some(segment) = &options.forward_to {
            variables.set(settings::FORWARD, segment.to_string());
        }
        let name = variables.session().map_err(Failure::usage)?.unwrap_or(default_name);
        variables.set_session(name.as_str());
        variables.remove(settings::LAUNCH);
        variables.set(settings::SECCOMP, probe::harmless_filters());
        variables.remove(settings::EXPECTS_PYTHON);
        variables.remove(settings::GPU_MONITOR);
        variables.remove(settings::SECCOMP_SPARES_READERS);
        if probe::has_filters_that_spare_readers() {
            variables.set(settings::SECCOMP_SPARES_READERS, "1");
        }
        if variables.get(settings::EVENTS).is_none() && !options.measure.has_events() {
            translate_amd_counters(&mut variables);
        }
        let inherited = Settings::new(name.clone(), &variables).map_err(Failure::usage)?.defaults;
        // A counter file may be a pipe, which can be read only once.
        let measure = options.measure.with_file_contents()?;
        variables.set_changes(&measure.changes(&inherited)?);
        let mut gpu_variables = Vec::new();
        if measure.traces_gpu {
            gpu_variables = gpu::injection::prepare(&mut variables, &measure.gpu_counter_sets()?);
        }
        for (variable, interval) in [(settings::POLL, options.poll), (settings::FLUSH, options.flush)] {
            if let Some(interval) = interval {
                variables.set(variable, interval.as_secs_f64().to_string());
            }
        }
        if let Some(output) = &options.output {
            variables.set(settings::OUTPUT, output);
        }

        let mut settings = Settings::new(name, &variables).map_err(Failure::usage)?;
        if let Some(fault) = settings.errors.first() {
            return Err(Failure::usage(fault));
        }
        settings.notices.clear();
        let has_chosen_output = variables.get(settings::OUTPUT).is_some();
        // The settings have these paths made absolute, which matters if the job changes its directory.
        variables.set(settings::OUTPUT, &settings.output);
        if let Some(log) = &settings.log {
            variables.set(settings::LOG, log);
        }
        symbols::kernel::warm_cache();
        Ok(Self { settings, variables, gpu_variables, has_chosen_output })
    }

    /// Tells the agent if `command` is going to run Python, so that a window which opens before then suits it.
    pub fn note_command(&mut self, command: &[OsString], program: &Path) {
        if program::runs_python(command, program) {
            self.variables.set(settings::EXPECTS_PYTHON, "1");
            self.settings.python.is_expected = true;
        }
    }

    /// Makes sure that the session has a monitor on this node, if the node may have a GPU.
    pub fn start_gpu_monitor(&mut self) {
        self.settings.gpu.monitor = gpu::monitor::ensure_running(&self.settings.segment);
        if let Some(name) = &self.settings.gpu.monitor {
            self.variables.set(settings::GPU_MONITOR, name);
        }
    }

    pub fn set_output(&mut self, output: PathBuf) {
        self.variables.set(settings::OUTPUT, &output);
        self.settings.output = output;
    }

    /// Checks that windows can be written. If the session is live already, this adopts its directory.
    pub fn prepare_output(&mut self) -> Result<()> {
        if let Ok(session) = Session::read(&self.settings.segment)
            && session.is_live()
        {
            self.adopt_output_of(&session);
            return Ok(());
        }
        self.probe_output()
            .map_err(|error| anyhow!(directory::explain_write_error(&self.settings.output, &error)))
    }

    fn adopt_output_of(&mut self, session: &Session) {
        let output = session.output();
        let has_other_output = self.has_chosen_output && output != self.settings.output;
        if has_other_output || session.wanted.session.defaults != self.settings.defaults {
            console::tell(&format!(
                "joining session {}, which keeps its own settings and records in {}",
                session.name(),
                output.display()
            ));
        }
        self.set_output(output.into());
    }

    /// Creates and removes a directory where the first window would create one.
    fn probe_output(&self) -> io::Result<()> {
        let output = &self.settings.output;
        // The default directory appears with the first window, so a job that is never measured leaves none.
        if self.has_chosen_output {
            private::create_directories(output)?;
        }
        let nearest = output.ancestors().find(|path| path.exists()).unwrap_or(Path::new("/"));
        let trial = nearest.join(format!(".perftap-trial-{}", Pid::current()));
        std::fs::create_dir(&trial)?;
        std::fs::remove_dir(&trial)
    }
}

/// Sets perftap's events from AMD's variable of counters. An agent could read that variable itself, but
/// only the controller knows the CPU vendors' names of events.
fn translate_amd_counters(variables: &mut Variables) {
    let mut notices = Vec::new();
    let sets = variables.amd_counters(&libpfm::catalog(), &mut notices);
    for notice in &notices {
        console::tell(notice);
    }
    variables.set_changes(&SpecChanges { sets, ..SpecChanges::default() });
}
