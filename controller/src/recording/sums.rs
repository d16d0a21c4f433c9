//! The sums into which samples and waits are merged.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;

use super::off_cpu::ThreadRole;

/// The number of equal time slices that a diff divides a window into, to see how a function's share varies.
pub const TIME_SLICES: usize = 32;

/// A stack in the threads of one name. Samples are summed by this.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ThreadStack {
    /// An index into the window's thread names.
    pub thread_name: u32,
    /// The index of the stack's innermost node.
    pub node: u32,
    /// Whether the unwinder reached the thread's root.
    pub is_whole: bool,
    /// Whether the threads were off the CPU.
    pub is_waiting: bool,
    /// Samples are not divided by this unless wall time is wanted.
    pub role: ThreadRole,
}

/// A number of samples and their weight. For blocked stacks, a number of waits and their nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    pub samples: u64,
    /// The events that the samples stand for, or their number where they all weigh the same. See [`super::rates`].
    pub weight: u64,
}

impl std::ops::AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        self.samples = self.samples.saturating_add(other.samples);
        self.weight = self.weight.saturating_add(other.weight);
    }
}

/// A single sample with its time, for the export formats that have a timeline.
#[derive(Clone, Copy, Debug)]
pub struct TimedSample {
    /// The time since the start of the sample's file.
    pub after_ns: u64,
    /// An index into the threads of the sample's file.
    pub thread: u32,
    pub cpu: u32,
    pub stack: ThreadStack,
    pub weight: u64,
}

/// The time that one thread was off the CPU in one stack, between two checkpoints.
#[derive(Clone, Debug)]
pub struct TimedWait {
    /// The times of the two checkpoints, since the start of the wait's file.
    pub between_ns: Range<u64>,
    /// An index into the threads of the wait's file.
    pub thread: u32,
    pub stack: ThreadStack,
    pub waited_ns: u64,
}

/// A stack during one of the window's [`TIME_SLICES`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StackInSlice {
    pub node: u32,
    pub slice: u8,
    /// Whether the threads were waiting, and have the role of helpers.
    pub is_waiting_helper: bool,
}

/// The weights that one of many merged windows has in its stacks, at about three bytes for each stack. They are in a
/// unit of their own, so only their shares have a meaning.
#[derive(Default)]
pub struct PackedWeights(Box<[u8]>);

impl PackedWeights {
    /// The time slices are not kept.
    pub fn new(weights: impl Iterator<Item = (StackInSlice, u64)>) -> Self {
        let key_of = |stack: StackInSlice| u64::from(stack.node) << 1 | u64::from(stack.is_waiting_helper);
        let mut entries: Vec<(u64, u64)> = weights.map(|(stack, weight)| (key_of(stack), weight)).collect();
        entries.sort_unstable();
        // Samples of a clock all weigh their period, which would take four bytes.
        let least = entries.iter().map(|(_, weight)| *weight).min().unwrap_or(0).max(1);
        let unit = if entries.iter().all(|(_, weight)| weight % least == 0) { least } else { 1 };
        let mut previous_key = 0;
        for (key, weight) in &mut entries {
            (*key, *weight) = (*key - std::mem::replace(&mut previous_key, *key), *weight / unit);
        }
        Self(postcard::to_stdvec(&entries).expect("a vector takes any payload").into())
    }

    /// Every stack is in the first time slice. A stack may come more than once.
    pub fn unpack(&self) -> impl Iterator<Item = (StackInSlice, u64)> + use<> {
        let entries: Vec<(u64, u64)> = postcard::from_bytes(&self.0).unwrap_or_default();
        let mut key = 0;
        entries.into_iter().map(move |(step, weight)| {
            key += step;
            (StackInSlice { node: (key >> 1) as u32, slice: 0, is_waiting_helper: key & 1 == 1 }, weight)
        })
    }
}

/// The weight that one rank has in one stack.
#[derive(Clone, Copy)]
pub struct RankWeight {
    pub rank: u32,
    pub node: u32,
    pub weight: u64,
}

/// The sums of some of one file's samples.
#[derive(Clone)]
pub struct SampleSums {
    /// There is an entry for each of the file's threads.
    pub by_thread: Vec<Amount>,
    /// There is an entry for each of the file's regions.
    pub by_region: Vec<Amount>,
}

/// What is kept of one file's samples, beside their share of the merged stacks.
pub struct FileSamples {
    /// The samples that the filter selected.
    pub selected: SampleSums,
    /// All samples, whatever the filter.
    pub all: SampleSums,
    pub all_by_rank: Vec<RankWeight>,
    /// This is `None` if the filter selects all samples.
    pub selected_by_rank: Option<Vec<RankWeight>>,
    /// The nanoseconds for which the ranks' main threads were blocked, whatever the filter.
    pub blocked_by_rank: Vec<RankWeight>,
    /// Each selected sample. This is empty unless the window is read with its timeline.
    pub timeline: Vec<TimedSample>,
    /// The same for the selected waits.
    pub timed_waits: Vec<TimedWait>,
}

impl FileSamples {
    /// Multiplies every weight of samples, which is the file's own at first, by the scale of the file's rate.
    pub fn scale_weights(&mut self, scale: u64) {
        let mut weights: Vec<&mut u64> = Vec::new();
        for SampleSums { by_thread, by_region } in [&mut self.selected, &mut self.all] {
            weights.extend(by_thread.iter_mut().chain(by_region).map(|amount| &mut amount.weight));
        }
        let by_rank = self.all_by_rank.iter_mut().chain(self.selected_by_rank.iter_mut().flatten());
        weights.extend(by_rank.map(|entry| &mut entry.weight));
        for weight in weights.into_iter().chain(self.timeline.iter_mut().map(|sample| &mut sample.weight)) {
            *weight = weight.saturating_mul(scale);
        }
    }
}

/// The sums of the selected samples and waits of all files.
#[derive(Default)]
pub struct StackSums {
    pub samples: HashMap<ThreadStack, Amount>,
    /// How often threads blocked in each stack, and for how many nanoseconds.
    pub waits: HashMap<ThreadStack, Amount>,
    /// The nanoseconds in each stack, on and off the CPU. This is empty unless wall time is wanted.
    pub wall: HashMap<ThreadStack, Amount>,
    pub samples_by_cpu: BTreeMap<u32, Amount>,
    /// The weight of the processes that have some sample in Python, with their threads that have none.
    pub python_process_weight: u64,
    /// This is empty unless the window is read with its time slices. For wall time it has nanoseconds.
    pub weight_by_slice: HashMap<StackInSlice, u64>,
}
