//! Sums a GPU's idle time, its kernels' time and the waits for it by *place*: the job's own code that a stack is in.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::analysis::model::{
    FrameView, Function, Gpu, IdleGap, KernelTotal, RegionPath, StackTables, ThreadStack, TracedDevice,
};
use crate::analysis::operators;
use crate::analysis::waiting::libraries::{is_gpu_runtime, is_system};
use crate::analysis::waiting::site::Site;

const NVCC_STUBS: [&str; 2] = ["__device_stub__Z", "__wrapper__device_stub_"];

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place<'a> {
    /// The innermost frame of the job's own code, or else the stack's innermost. Only a Python frame has its line.
    pub caller: FrameView<'a>,
    /// What that has called: a function of the GPU's runtime, or one that the thread was blocked in.
    pub call: Option<&'a str>,
    /// The outermost of PyTorch's operators on the stack.
    pub operator: Option<String>,
    pub is_blocked: bool,
    pub region: Option<&'a str>,
}

impl Place<'_> {
    /// Whether the stack has none of the job's code, so that the caller is the operator's own frame.
    pub fn is_only_operator(&self) -> bool {
        operators::public_name(self.caller.name).is_some()
    }

    pub fn is_known(&self) -> bool {
        ![Function::NOT_SAMPLED, Function::NO_STACK].contains(&self.caller.name)
    }
}

/// The sums of one place.
pub struct PlaceTime<'a> {
    /// Here a native caller has the line with the most time.
    pub place: Place<'a>,
    /// The stack with the most time.
    pub stack: ThreadStack,
    pub time_ns: u64,
    pub calls: u64,
    pub bytes: u64,
}

/// Collects stacks into places.
struct Places<'a> {
    tables: &'a StackTables,
    by_stack: HashMap<ThreadStack, Place<'a>>,
    /// Each has the time of its heaviest stack.
    sums: BTreeMap<Place<'a>, (PlaceTime<'a>, u64)>,
}

impl<'a> Places<'a> {
    fn new(gpu: &'a Gpu) -> Self {
        Self { tables: &gpu.launches.tables, by_stack: HashMap::default(), sums: BTreeMap::new() }
    }

    /// `amend` makes the stack's place into the one that it is summed by.
    fn add(
        &mut self,
        stack: ThreadStack,
        [time_ns, calls, bytes]: [u64; 3],
        amend: impl FnOnce(Place<'a>) -> Place<'a>,
    ) {
        let place = amend(self.by_stack.entry(stack).or_insert_with(|| place_of(self.tables, stack)).clone());
        let mut key = place.clone();
        if !key.caller.is_python {
            (key.caller.file, key.caller.line) = (None, None);
        }
        let empty = || (PlaceTime { place: place.clone(), stack, time_ns: 0, calls: 0, bytes: 0 }, 0);
        let (sum, heaviest_ns) = self.sums.entry(key).or_insert_with(empty);
        if time_ns > *heaviest_ns {
            (sum.place, sum.stack, *heaviest_ns) = (place, stack, time_ns);
        }
        sum.time_ns = sum.time_ns.saturating_add(time_ns);
        sum.calls = sum.calls.saturating_add(calls);
        sum.bytes = sum.bytes.saturating_add(bytes);
    }

    fn add_idle(&mut self, idle_in: &'a [(ThreadStack, RegionPath, u64)]) {
        for (stack, region, time_ns) in idle_in {
            // A line that launches many small kernels is one cause, whichever part of each launch was sampled.
            let merge_launches = |place: Place<'a>| Place {
                call: place.call.filter(|_| place.is_blocked),
                operator: None,
                region: region.as_deref(),
                ..place
            };
            self.add(*stack, [*time_ns, 0, 0], merge_launches);
        }
    }

    fn longest_first(self) -> Vec<PlaceTime<'a>> {
        let mut places: Vec<_> = self.sums.into_values().map(|(sum, _)| sum).collect();
        places.sort_by_key(|place| Reverse(place.time_ns));
        places
    }
}

fn place_of(tables: &StackTables, stack: ThreadStack) -> Place<'_> {
    let views = tables.views(stack.node);
    let operator = views.iter().rposition(|frame| operators::public_name(frame.name).is_some());
    let runtime = views.iter().rposition(is_gpu_runtime);
    // nvcc gives each kernel a host function of the same name, which only calls the kernel's stub.
    let stub = views.iter().rposition(|frame| NVCC_STUBS.iter().any(|stub| frame.name.contains(stub)));
    let innermost = runtime.map_or(0, |position| position + 1).max(stub.map_or(0, |position| position + 2));
    let frames = views.get(innermost..).unwrap_or_default();
    let site = Site::of(frames);
    let mut caller = site.caller.map(|position| frames[position]);
    // The threads of a backward pass have none of the job's code, and their operator says more than a library's frame.
    if let Some(position) = operator.filter(|_| !caller.is_some_and(|caller| caller.is_python)) {
        let is_own = |frame: &&FrameView<'_>| !is_system(frame) && !frame.module.starts_with("libtorch");
        caller = views[position..].iter().find(is_own).or(views.get(position)).copied();
    }
    let operator = operator.and_then(|position| operators::public_name(views[position].name));
    let caller = caller
        .or_else(|| views.iter().find(|frame| !is_system(frame)).or(views.first()).copied())
        .unwrap_or_default();
    let of_runtime = views
        .iter()
        .rev()
        .find(|frame| is_gpu_runtime(frame) && frame.is_named() && !frame.name.starts_with("__device_stub"));
    let call = of_runtime.copied().or_else(|| site.call_frame(frames).filter(|_| stack.is_waiting));
    let call = call.filter(|call| call.name != caller.name).map(|call| call.bare_name());
    Place { caller, call, operator, is_blocked: stack.is_waiting, region: None }
}

/// Returns where the threads that these devices waited for were, in the devices' idle time.
pub fn idle<'a>(gpu: &'a Gpu, devices: &'a [TracedDevice]) -> Vec<PlaceTime<'a>> {
    let mut places = Places::new(gpu);
    for device in devices {
        places.add_idle(&device.idle_in);
    }
    places.longest_first()
}

/// Returns each of a device's gaps, with the place that has the most of its time.
pub fn gaps<'a>(gpu: &'a Gpu, device: &'a TracedDevice) -> Vec<(&'a IdleGap, Place<'a>)> {
    let (mut places, mut gaps) = (Places::new(gpu), Vec::new());
    for gap in &device.gaps {
        places.add_idle(&gap.idle_in);
        let sums = std::mem::take(&mut places.sums).into_values();
        gaps.extend(sums.max_by_key(|(sum, _)| sum.time_ns).map(|(sum, _)| (gap, sum.place)));
    }
    gaps
}

/// Returns the places that have launched a kernel.
pub fn launches<'a>(gpu: &'a Gpu, kernel: &KernelTotal) -> Vec<PlaceTime<'a>> {
    let mut places = Places::new(gpu);
    for (stack, time_ns) in &kernel.time_by_stack {
        places.add(*stack, [*time_ns, 0, 0], |place| Place { call: None, ..place });
    }
    places.longest_first()
}

/// Returns where the job has waited for a device or for a copy.
pub fn waits(gpu: &Gpu) -> Vec<PlaceTime<'_>> {
    let mut places = Places::new(gpu);
    for wait in &gpu.sums.waits {
        let name_call = |place| Place { call: Some(&wait.function), region: wait.region.as_deref(), ..place };
        places.add(wait.stack, [wait.time_ns, wait.calls, wait.bytes], name_call);
    }
    places.longest_first()
}

/// Returns the function that has the most of some idle time: its heaviest place, and the time of all its places.
pub fn leading_function<'a, 'b>(places: &'b [PlaceTime<'a>]) -> Option<(&'b Place<'a>, u64)> {
    let mut functions: BTreeMap<_, (&Place<'a>, u64)> = BTreeMap::new();
    for PlaceTime { place, time_ns, .. } in places.iter().filter(|sum| sum.place.is_known()) {
        let FrameView { name, module, file, is_python, .. } = place.caller;
        let (_, total_ns) = functions.entry((name, module, file.filter(|_| is_python))).or_insert((place, 0));
        *total_ns = total_ns.saturating_add(*time_ns);
    }
    functions.into_values().max_by_key(|(_, time_ns)| *time_ns)
}
