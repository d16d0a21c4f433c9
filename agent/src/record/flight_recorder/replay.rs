//! Turns what a [`History`] holds into the frames of a file.

use std::collections::{HashMap, HashSet};

use perftap_common::recording::frame::{
    Births, Counts, Frame, Location, Profile, Reading, RegionTotal, Regions, Row, Sample, Scope, Span, Spans,
    Suspension, Thread, Unit, Wait,
};

use super::{History, State, Tick, held};
use crate::code::interner::Interner;

/// Copies the entries of one era's tables that are in use, under new numbers.
struct Copier<'a> {
    tables: &'a Profile,
    threads: HashMap<u32, u32>,
    modules: HashMap<u32, u32>,
    nodes: HashMap<u32, u32>,
}

impl Copier<'_> {
    fn thread(&mut self, old: u32, to: &mut Interner) -> u32 {
        *self.threads.entry(old).or_insert_with(|| to.thread(self.tables.threads[old as usize].clone()))
    }

    fn node(&mut self, old: u32, to: &mut Interner) -> u32 {
        let Self { tables, modules, nodes, .. } = self;
        *nodes.entry(old).or_insert_with(|| {
            let copy = |location: u32| {
                let mut location = tables.locations[location as usize].clone();
                if let Location::Native { module, .. } = &mut location {
                    *module = *modules
                        .entry(*module)
                        .or_insert_with(|| to.module(tables.modules[*module as usize].clone()));
                }
                to.location(location)
            };
            let stack: Vec<u32> = tables.stack(old).map(copy).collect();
            to.stack(&stack).unwrap_or(0)
        })
    }
}

fn since(now: Reading, then: Option<&Reading>) -> Reading {
    let then = then.copied().unwrap_or_default();
    let (enabled_then, running_then) = then.shared.unwrap_or_default();
    let shared = now.shared.map(|(enabled, running)| {
        (enabled.saturating_sub(enabled_then), running.saturating_sub(running_then))
    });
    Reading { value: now.value.saturating_sub(then.value), shared }
}

impl History {
    /// How long after the measurement's start the stretch begins, and its frames but for the first and the last.
    pub fn replay(&self) -> (u64, Vec<Frame>) {
        let (mut interner, mut frames) = (Interner::default(), Vec::new());
        let has_row = |scope| self.readings.range((scope, 0)..=(scope, u32::MAX)).next().is_some();
        for ((pid, tid), name) in
            self.thread_names.iter().filter(|((pid, tid), _)| has_row(Scope::Thread(*pid, *tid)))
        {
            interner.thread(Thread { pid: *pid, tid: *tid, name: name.clone() });
        }
        let copier = |(era, tables)| {
            (era, Copier { tables, threads: HashMap::new(), modules: HashMap::new(), nodes: HashMap::new() })
        };
        let mut copiers: HashMap<&usize, Copier<'_>> = self.tables.iter().map(copier).collect();
        let (mut state, mut peak) = (self.base.clone(), 0);
        // The first sample's time was given from one that has dropped out.
        let mut early_us = (self.base.elapsed_ns / 1000).saturating_sub(self.base.last_sample_us);
        for (index, tick) in self.ticks.iter().enumerate() {
            let mut waits = Vec::new();
            if let Some(copier) = copiers.get_mut(&tick.era) {
                for sample in &tick.samples {
                    let (thread, node) = (
                        copier.thread(sample.thread, &mut interner),
                        copier.node(sample.node, &mut interner),
                    );
                    interner.sample(Sample {
                        after_us: sample.after_us.saturating_sub(std::mem::take(&mut early_us)),
                        thread,
                        node,
                        ..*sample
                    });
                }
                let copy = |wait: &Wait| Wait {
                    thread: copier.thread(wait.thread, &mut interner),
                    node: copier.node(wait.node, &mut interner),
                    ..*wait
                };
                waits = tick.waits.iter().map(copy).collect();
            }
            state.add(tick);
            frames.push(Frame::Profile(interner.take()));
            frames.extend((!waits.is_empty()).then_some(Frame::Waits(waits)));
            frames.push(Frame::Counts(self.counts(tick, &state, index == 0, &mut peak)));
        }
        if let Some(now) = state.births {
            let then = self.base.births.unwrap_or_default();
            frames.push(Frame::Births(Births {
                threads: now.threads - then.threads,
                processes: now.processes - then.processes,
                // One that was born before the stretch may have been sampled for the first time in it.
                unlisted_threads: now.unlisted_threads.saturating_sub(then.unlisted_threads),
                unlisted_processes: now.unlisted_processes.saturating_sub(then.unlisted_processes),
            }));
        }
        if !self.region_names.is_empty() {
            frames.extend([Frame::Regions(self.regions(&state)), Frame::Spans(self.spans())]);
        }
        if !state.suspensions.is_empty() {
            frames.push(Frame::Suspensions(
                state.suspensions.values().map(|now| self.suspension(now)).collect(),
            ));
        }
        frames
            .extend((!self.ranks.is_empty()).then(|| Frame::Ranks(self.ranks.clone().into_iter().collect())));
        let cut = self.is_cut_short.then(|| {
            let seconds = (state.elapsed_ns - self.base.elapsed_ns) as f64 / 1e9;
            format!(
                "the flight recorder holds only {seconds:.1} s in its memory; lower -F for a longer stretch"
            )
        });
        frames.extend(self.caveats.iter().cloned().chain(cut).map(Frame::Caveat));
        (self.base.elapsed_ns, frames)
    }

    /// What is held is given as it was whenever it reaches a new `peak`.
    fn counts(&self, tick: &Tick, state: &State, is_first: bool, peak: &mut u64) -> Counts {
        let held_place = self
            .counters
            .iter()
            .position(|counter| counter.unit == Unit::BytesHeld)
            .map(|place| place as u32);
        let now_held = held_place.map_or(0, |place| held(&state.readings, place));
        let is_peak = now_held > std::mem::replace(peak, now_held.max(*peak));
        let changed: HashSet<_> = tick.counts.rows.iter().map(|row| (row.scope, row.counter)).collect();
        let row = |(key @ (scope, counter), now): (&(Scope, u32), &Reading)| {
            let reading = match Some(*counter) == held_place {
                true => is_peak.then_some(*now),
                false => {
                    (is_first || changed.contains(key)).then(|| since(*now, self.base.readings.get(key)))
                }
            };
            Some(Row { scope: *scope, counter: *counter, reading: reading? })
        };
        Counts {
            elapsed_ns: state.elapsed_ns - self.base.elapsed_ns,
            span_ns: tick.counts.span_ns,
            lost_samples: state.lost_samples - self.base.lost_samples,
            agent_cpu_ns: state.agent_cpu_ns.saturating_sub(self.base.agent_cpu_ns),
            rows: state.readings.iter().filter_map(row).collect(),
            withdrawn: Vec::new(),
        }
    }

    fn spans(&self) -> Spans {
        let clip = |span: &Span| {
            let [start_ns, end_ns] = [0, span.length_ns]
                .map(|after_ns| (span.start_ns + after_ns).saturating_sub(self.base.elapsed_ns));
            Span { start_ns, length_ns: end_ns - start_ns, ..*span }
        };
        Spans {
            ended: self.ticks.iter().flat_map(|tick| &tick.spans).map(clip).collect(),
            open: self.open_spans.iter().map(clip).collect(),
            left_out: self.ticks.iter().map(|tick| tick.spans_left_out).sum(),
        }
    }

    fn suspension(&self, now: &Suspension) -> Suspension {
        let then = self.base.suspensions.get(&now.region).copied().unwrap_or_default();
        Suspension {
            region: now.region,
            wall_ns: now.wall_ns.saturating_sub(then.wall_ns),
            unobserved_ns: now.unobserved_ns.saturating_sub(then.unobserved_ns),
        }
    }

    fn regions(&self, state: &State) -> Regions {
        let nothing = RegionTotal::default();
        let total = |now: &RegionTotal| {
            let then = self.base.regions.get(&now.region).unwrap_or(&nothing);
            let wall_ns = now.wall_ns.saturating_sub(then.wall_ns);
            let was_suspended =
                state.suspensions.get(&now.region).is_some_and(|now| self.suspension(now).wall_ns > 0);
            RegionTotal {
                region: now.region,
                // One that was open all along has had one call, as in any window.
                calls: now.calls.saturating_sub(then.calls).max((wall_ns > 0 || was_suspended).into()),
                wall_ns,
                readings: now
                    .readings
                    .iter()
                    .enumerate()
                    .map(|(place, now)| since(*now, then.readings.get(place)))
                    .collect(),
            }
        };
        let mut regions = Regions {
            names: self.region_names.clone(),
            counters: self.region_counters.clone(),
            totals: state.regions.values().map(total).collect(),
            sample_steps: Vec::new(),
        };
        let placed = self.ticks.iter().flat_map(|tick| &tick.placed);
        regions.set_samples(
            placed.filter_map(|(sample, region)| Some((sample.checked_sub(self.base.samples)?, *region))),
        );
        regions
    }
}
