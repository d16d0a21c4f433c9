//! Carries out the state machine's actions and calls on the real board, kernel and files.

use std::io;
use std::time::Duration;

use perftap_common::clock;
use perftap_common::control::{
    Begins, EXIT, Result, START, STOP, Snapshot, WindowOrder, describe_agent, forward,
};
use perftap_common::process::ProcessId;
use perftap_common::recording::frame::Ending;
use perftap_common::recording::{WindowNumber, directory};
use perftap_common::settings::Settings;
use perftap_common::spec::Spec;

use super::measurements::Measurements;
use super::{coverage, launcher};
use crate::kernel::{Kernel, seccomp};
use crate::proc::tree::ProcessTree;
use crate::record::measurement::{ArmError, ArmedMeasurement, Owner};
use crate::runtime::diagnostics::note;
use crate::session::membership::Membership;
use crate::session::state_machine::{Action, Call, Event, Executor, ForwardedCommands, Inputs, ProbePlan};
use crate::sources::dump::DumpPolicy;
use crate::sources::regions::RegionServer;
use crate::sources::registries::Registries;

/// AMD's agent spins, so it takes a command within microseconds unless it is busy with the last one.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(1);

const OUT_OF_MEMORY: &str = "the agent could get no more memory in the job, and ended the window at its last flush; \
                             raise `ulimit -v`, or launch the job with --outside";

enum RegionServerState {
    /// No thread of the session has had regions yet.
    NotNeeded,
    Running(RegionServer),
    /// The server could not be started, or has made way for a successor's.
    Stopped,
}

/// The resources of an agent. The state machine decides what happens to them.
pub struct AgentExecutor<'a> {
    settings: &'a Settings,
    pub membership: Membership,
    /// The processes that the agent measures, unless other agents do.
    pub tree: ProcessTree,
    /// The seccomp filters under which the agent's system calls are known to be safe.
    pub harmless_filters: Option<String>,
    pub measurements: Measurements,
    pub registries: Registries,
    region_server: RegionServerState,
}

impl<'a> AgentExecutor<'a> {
    pub fn new(settings: &'a Settings, membership: Membership, tree: ProcessTree) -> Self {
        Self {
            settings,
            membership,
            tree,
            // If no launcher has tried the filters, those that the program was started under are trusted.
            harmless_filters: settings.harmless_filters.clone().or_else(seccomp::filters),
            measurements: Measurements::default(),
            registries: Registries::default(),
            region_server: RegionServerState::NotNeeded,
        }
    }

    /// Returns the kernel interface that is safe under the job's current seccomp filters.
    pub fn kernel(&self) -> &'static dyn Kernel {
        seccomp::kernel(self.harmless_filters.as_deref())
    }

    fn dump_policy(&self) -> DumpPolicy {
        DumpPolicy {
            harmless_filters: self.harmless_filters.clone(),
            is_reading_forbidden: self.settings.python.is_forbidden,
        }
    }

    /// Starts the region server, unless that has been tried before.
    pub fn start_region_server(&mut self) {
        let RegionServerState::NotNeeded = self.region_server else { return };
        self.region_server = match RegionServer::start(
            &self.membership.slot,
            self.settings.launch,
            &self.registries.regions,
            &self.registries.tracers,
            self.dump_policy(),
        ) {
            Ok(server) => {
                self.measurements.exclude_thread(server.tid());
                RegionServerState::Running(server)
            }
            Err(error) => {
                note!(Error, "regions cannot reach us: {error}");
                RegionServerState::Stopped
            }
        };
    }

    pub fn stop_region_server(&mut self) {
        self.region_server = RegionServerState::Stopped;
    }

    /// Records a panic in the open window and in the slot. The slot stays, for `perftap status` to show.
    pub fn report_panic(&mut self, panic: String) {
        self.measurements.drop_window_after_panic();
        self.membership.slot.set_panic(panic);
        let _ = self.membership.publish_slot();
    }

    pub fn renew_measurement(&mut self) {
        let owner = owner(self.settings, &self.membership, &self.region_server, self.kernel());
        self.measurements.renew(&owner, &self.membership.output);
    }

    fn arm(
        &self,
        spec: &Spec,
        foreign: Vec<ProcessId>,
        may_wait_long: bool,
        is_recorded: bool,
    ) -> std::result::Result<ArmedMeasurement, ArmError> {
        let owner = owner(self.settings, &self.membership, &self.region_server, self.kernel());
        let mut tree = self.tree.clone();
        tree.foreign = foreign;
        // A measurement that only tests a condition needs neither regions nor traces.
        let mut spec = Spec { gpu: self.settings.gpu.clone(), ..spec.clone() };
        spec.gpu.traces &= is_recorded;
        ArmedMeasurement::arm(&owner, tree, &spec, may_wait_long, is_recorded.then_some(&self.registries))
    }

    fn arm_window(&mut self, order: &WindowOrder, foreign: Vec<ProcessId>) -> Event {
        let may_wait_long = matches!(order.begins, Begins::Armed { until_ns: None });
        match self.arm(&order.spec, foreign, may_wait_long, true) {
            Ok(armed) => {
                self.measurements.set_armed(armed);
                Event::Armed
            }
            Err(error) => self.fail_to_open(order.window, error.to_string()),
        }
    }

    fn open_window(&mut self, order: &WindowOrder, at_ns: Option<u64>, is_late: bool) -> Event {
        let dump_settings = order.cause.is_some().then(|| self.dump_policy().settings()).filter(|_| !is_late);
        let Membership { wanted, output, .. } = &self.membership;
        let history_ns = wanted.recorder_of(order).and_then(|recorder| recorder.timing.last_ns);
        match self.measurements.open_window(order, at_ns, is_late, output, dump_settings, history_ns) {
            Ok(start_ns) => {
                note!(Info, "opened window {}", order.window);
                Event::WindowOpened { start_ns }
            }
            Err(error) => self
                .fail_to_open(order.window, directory::explain_write_error(&self.membership.output, &error)),
        }
    }

    fn fail_to_open(&mut self, window: WindowNumber, why: String) -> Event {
        note!(Error, "{why}");
        let slot = &mut self.membership.slot;
        let why = if slot.rank.is_some() { format!("{}: {why}", describe_agent(slot)) } else { why };
        slot.set_failure(window, why.clone());
        Event::WindowFailed { why }
    }

    fn end_window(&mut self, ending: Ending, caveat: Option<&str>) {
        let Some(window) = self.measurements.open_window_number() else { return };
        note!(Info, "window {window}: {ending:?}");
        let outcome = self.measurements.complete_window_file(ending, caveat);
        if let Some(why) = self.explain_write(outcome) {
            self.membership.slot.set_failure(window, why);
        }
    }

    fn save_snapshot(&mut self, snapshot: &Snapshot) {
        let clock = self.membership.wanted.flight_recorder().and_then(|recorder| recorder.clock);
        let dump_settings = self.dump_policy().settings();
        let outcome =
            self.measurements.save_snapshot(snapshot, clock, &self.membership.output, dump_settings);
        let error = self.explain_write(outcome);
        self.membership.set_snapshot_outcome(snapshot.window, error);
    }

    /// Logs and returns the error of a write to the recording.
    fn explain_write(&self, outcome: io::Result<()>) -> Option<String> {
        let why = directory::explain_write_error(&self.membership.output, &outcome.err()?);
        note!(Error, "{why}");
        Some(why)
    }

    fn open_probe(&mut self, plan: ProbePlan) -> Event {
        let ProbePlan { spec, foreign, history_ns, conditions } = plan;
        let armed = match self.arm(&spec, foreign, false, history_ns.is_some()) {
            Ok(armed) => armed,
            Err(error) => return Event::ProbeFailed { schedule_id: None, why: error.to_string() },
        };
        match self.measurements.start_probe(armed, history_ns.unwrap_or(0), &conditions) {
            Ok(()) => Event::ProbeOpened,
            Err(error) => Event::ProbeFailed { schedule_id: Some(error.schedule_id), why: error.to_string() },
        }
    }

    fn forward(&mut self, commands: ForwardedCommands) -> Result<()> {
        let Some(segment) = &self.settings.forward else { return Ok(()) };
        if !self.membership.is_first_among(&self.membership.board.members()?) {
            return Ok(());
        }
        let mut failure = None;
        for (is_due, command) in [(commands.stop, STOP), (commands.start, START), (commands.exit, EXIT)] {
            if is_due && let Err(error) = forward::send(segment, command, FORWARD_TIMEOUT) {
                note!(Warn, "{error}");
                failure = Some(error.to_string());
                break;
            }
        }
        self.membership.slot.set_forward_error(failure);
        Ok(())
    }
}

fn owner<'a>(
    settings: &Settings,
    membership: &'a Membership,
    server: &RegionServerState,
    kernel: &'static dyn Kernel,
) -> Owner<'a> {
    Owner {
        session: &membership.wanted.session.name,
        slot: &membership.slot,
        kernel,
        helper: match server {
            RegionServerState::Running(server) => Some(server.tid()),
            RegionServerState::NotNeeded | RegionServerState::Stopped => None,
        },
        agents_on_node: membership.agents_on_node(),
        rings: settings.rings,
        python: settings.python,
    }
}

impl Executor for AgentExecutor<'_> {
    fn inputs(&self) -> Inputs<'_> {
        Inputs { now_ns: clock::monotonic_ns(), wanted: &self.membership.wanted, slot: &self.membership.slot }
    }

    fn perform(&mut self, action: Action) {
        let Self { membership, measurements, registries: Registries { regions, .. }, .. } = self;
        match action {
            Action::ClearFailure => membership.slot.failure = None,
            Action::HoldArmed => measurements.hold_armed(),
            Action::Disarm => measurements.disarm(),
            Action::FlushWindow => measurements.flush_window(),
            Action::SuspendWindow => self.end_window(Ending::Suspended, None),
            Action::EndWindow { ending, caveat } => {
                self.end_window(ending, caveat);
                self.measurements.set_window_aside();
            }
            Action::AbortWindow => {
                if let Some(window) = measurements.abort_window(OUT_OF_MEMORY) {
                    membership.slot.set_failure(window, OUT_OF_MEMORY.into());
                }
            }
            Action::DiscardWindow => measurements.discard_window(),
            Action::CloseEndedWindow => measurements.close_ended_window(),
            Action::CheckpointProbe => measurements.checkpoint_probe(),
            Action::SaveSnapshot(snapshot) => self.save_snapshot(&snapshot),
            Action::SuspendProbe => measurements.suspend_probe(),
            Action::CloseProbe => measurements.close_probe(),
            Action::SetRegionTrigger { name, entries } => regions.lock().set_entry_trigger(&name, entries),
            Action::ClearRegionTrigger => regions.lock().clear_entry_trigger(),
            Action::ApplyRetention { retention, has_failed } => {
                membership.board.apply_retention(&retention, &membership.output, has_failed);
            }
        }
    }

    fn call(&mut self, call: Call) -> Result<Option<Event>> {
        let reply = match call {
            Call::Board(call) => return self.membership.call(call),
            Call::FindCoverage { given_ns, is_per_cpu: true } => {
                Event::CoverageFound(coverage::of_cpus(&self.membership, given_ns)?)
            }
            Call::FindCoverage { given_ns, is_per_cpu: false } => Event::CoverageFound(coverage::of_tree(
                &self.membership,
                &self.tree,
                self.settings.launch,
                &self.registries,
                given_ns,
            )?),
            Call::Arm { order, foreign } => self.arm_window(&order, foreign),
            Call::CheckThreads => Event::ThreadsChecked { have_changed: !self.measurements.refresh_armed() },
            Call::OpenWindow { order, at_ns, is_late } => self.open_window(&order, at_ns, is_late),
            Call::OpenProbe(plan) => self.open_probe(*plan),
            Call::TestCondition(condition) => {
                let (holds, interval_ns) = self.measurements.test_condition(&condition);
                Event::ConditionTested { holds, interval_ns }
            }
            Call::CheckLauncher => Event::LauncherChecked {
                is_launcher: launcher::leaves_conditions_to_ranks(&self.membership, &self.tree)?,
            },
            Call::Forward(commands) => {
                self.forward(commands)?;
                Event::Forwarded
            }
            Call::Answer { activity, is_covered } => {
                self.membership.slot.set_unsampled(self.measurements.unsampled().cloned());
                let outcome = self.membership.answer(activity, is_covered);
                self.measurements.finish_window_start();
                return outcome.map(|()| None);
            }
        };
        Ok(Some(reply))
    }
}
