//! Divides the weight of each of a profile's stacks between the window's steps.
//!
//! The weights are always the profile's own, and the timeline only says when they fell. So the steps of a
//! window add up to exactly what its text report shows.

use std::sync::Arc;

use foldhash::HashMap;

use super::steps::{ByStep, Steps};
use crate::analysis::frame_choice::Projection;
use crate::analysis::stack_sums::StackAmount;
use crate::analysis::{Amount, FrameChoice, Profile, ThreadRole, ThreadStack, TimeKind, Window};

/// A profile, with the weight of each of its stacks by step.
pub struct TimedProfile<'a> {
    pub profile: &'a Profile,
    /// This has the same tables, and the same stacks in the same order.
    pub by_step: Profile<ByStep>,
}

/// The profiles of one window.
pub struct TimedProfiles<'a> {
    pub all: TimedProfile<'a>,
    pub script: Option<TimedProfile<'a>>,
    pub blocked: TimedProfile<'a>,
}

impl<'a> TimedProfiles<'a> {
    pub fn of(window: &'a Window, steps: Steps) -> Self {
        let times = time_stacks(window, steps);
        let time_of = |stack: &ThreadStack| times.get(&without_role(*stack));
        let all = match window.time_kind() {
            // Only some launches have a stack, so each stack gets the times of the kernel that it has launched.
            Some(TimeKind::Gpu) => {
                let (by_name, tables) = (time_gpu_work(window, steps), &window.profile.tables);
                TimedProfile::new(&window.profile, |stack| {
                    by_name.get(&*tables.innermost_function(stack.node).name)
                })
            }
            _ => TimedProfile::new(&window.profile, time_of),
        };
        let script = window.script_profile.as_ref().map(|script| all.project_onto(script));
        Self { all, script, blocked: TimedProfile::new(&window.blocked, time_of) }
    }
}

impl<'a> TimedProfile<'a> {
    fn new<'t>(profile: &'a Profile, time_of: impl Fn(&ThreadStack) -> Option<&'t ByStep>) -> Self {
        let mut stacks = Vec::with_capacity(profile.stacks.len());
        for (stack, Amount { weight, .. }) in &profile.stacks {
            stacks.push((
                *stack,
                time_of(stack).map_or_else(|| ByStep::untimed(*weight), |time| time.scaled_to(*weight)),
            ));
        }
        Self { profile, by_step: Profile { tables: Arc::clone(&profile.tables), stacks } }
    }

    /// Returns the times of `script`, which has the same samples with only their script frames.
    fn project_onto(&self, script: &'a Profile) -> Self {
        let projection = Projection::new(&[self.profile], FrameChoice::Script);
        let mut times: HashMap<ThreadStack, ByStep> = HashMap::default();
        for (stack, weights) in &self.by_step.stacks {
            times.entry(projection.stack(*stack)).or_default().add_all(weights);
        }
        Self::new(script, |stack| times.get(stack))
    }

    /// Returns the weight of all stacks.
    pub fn weight(&self) -> ByStep {
        self.by_step.stacks.iter().flat_map(|(_, weights)| weights.iter()).collect()
    }
}

/// A sample has its thread's role only in a profile of wall time, and not in a timeline.
fn without_role(stack: ThreadStack) -> ThreadStack {
    ThreadStack { role: ThreadRole::default(), ..stack }
}

/// Returns when each stack was sampled or waited in. A wait is spread evenly between its two checkpoints.
fn time_stacks(window: &Window, steps: Steps) -> HashMap<ThreadStack, ByStep> {
    let mut times: HashMap<ThreadStack, ByStep> = HashMap::default();
    for timeline in &window.timelines {
        for sample in &timeline.samples {
            times.entry(sample.stack).or_default().add(steps.of_sample(timeline, sample), sample.weight);
        }
        for wait in &timeline.waits {
            let between_ns = steps.elapsed_range_ns(timeline.start_unix_ns, &wait.between_ns);
            let spread = steps.spread(wait.waited_ns, between_ns);
            times.entry(without_role(wait.stack)).or_default().add_all(&spread);
        }
    }
    times
}

/// Returns the time for which the GPUs ran each kernel and each kind of copy.
pub fn time_gpu_work(window: &Window, steps: Steps) -> HashMap<&str, ByStep> {
    let mut times: HashMap<&str, ByStep> = HashMap::default();
    for work in window.gpu.iter().flat_map(|gpu| &gpu.sums.queues).flat_map(|queue| &queue.work) {
        let time_ns = steps.elapsed_range_ns(work.start_unix_ns, &(0..work.length_ns));
        times.entry(&work.name).or_default().extend(steps.overlaps(time_ns));
    }
    times
}
