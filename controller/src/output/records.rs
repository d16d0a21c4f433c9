//! What windows and sessions consist of, as plain data. The fields are those of the command's JSON,
//! and `docs/reports.md` says what each means.
#![allow(missing_docs)]

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

macro_rules! records {
    ($($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[non_exhaustive]
        pub struct $name { $($(#[$attribute])* pub $field: $type,)* }
    )*};
}

fn is_so_by_default() -> bool {
    true
}

/// By perf's event names.
pub type Counters = BTreeMap<String, Counter>;

/// The JSON has null where `samples_status` says why there is no count, and these fields are plain numbers.
fn zero_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(0))
}

records! {
    /// One window, summed over its agents.
    Window {
        index: u32,
        label: Option<String>,
        start_unix_ns: Option<u64>,
        duration_ns: Option<u64>,
        start_skew_ns: Option<u64>,
        complete: bool,
        counters: Counters,
        metrics: BTreeMap<String, Option<f64>>,
        /// For each metric that rests on `/proc`'s ticks, about how far off it can be.
        #[serde(default)]
        metric_margins: BTreeMap<String, f64>,
        samples: Samples,
        /// The hottest first.
        functions: Vec<Function>,
        /// The hottest first. These count the same samples as `functions` does, in another way.
        #[serde(default)]
        script_functions: Vec<ScriptFunction>,
        processes: Vec<Process>,
        /// With those that were born in the window and never sampled.
        #[serde(default)]
        process_count: u64,
        #[serde(default)]
        thread_count: u64,
        cpus: Vec<Cpu>,
        /// Each comes after its parent.
        regions: Vec<Region>,
        warnings: Vec<String>,
    }

    /// A count, or why there is none.
    Counter {
        status: String,
        value: Option<u64>,
        unit: Option<String>,
        why: Option<String>,
        #[serde(default)]
        user_only: bool,
        /// The step that the value moves in, where that is more than 1.
        resolution: Option<u64>,
    }

    /// How many samples a window has.
    Samples {
        status: String,
        count: u64,
        whole: u64,
        lost: u64,
    }

    /// A function, and the samples in it.
    Function {
        name: String,
        module: String,
        #[serde(rename = "self")]
        self_samples: u64,
        #[serde(rename = "total")]
        total_samples: u64,
        self_share: f64,
        total_share: f64,
    }

    /// A function of Python, JavaScript or the like. Its own samples include the native code that it calls.
    ScriptFunction {
        name: String,
        file: Option<String>,
        line: Option<u32>,
        symbol: String,
        #[serde(rename = "self")]
        self_samples: u64,
        #[serde(rename = "total")]
        total_samples: u64,
        self_share: f64,
        total_share: f64,
    }

    /// A process of the job.
    Process {
        host: String,
        pid: u32,
        rank: Option<u32>,
        command: String,
        /// Says nothing of the job unless `samples_status` is `ok`.
        #[serde(deserialize_with = "zero_if_null")]
        samples: u64,
        #[serde(default)]
        samples_status: String,
        counters: Counters,
        threads: Vec<Thread>,
    }

    /// A thread of a process.
    Thread {
        tid: u32,
        /// The last that it had.
        name: String,
        /// Those that it was sampled under.
        #[serde(default)]
        names: Vec<ThreadName>,
        /// Says nothing of the job unless `samples_status` is `ok`.
        #[serde(deserialize_with = "zero_if_null")]
        samples: u64,
        #[serde(default)]
        samples_status: String,
        counters: Counters,
    }

    /// A thread's samples under one name.
    ThreadName {
        name: String,
        samples: Option<u64>,
    }

    /// One CPU of a per-CPU window.
    Cpu {
        cpu: u32,
        counters: Counters,
    }

    /// A region. The figures without `self_` include its children.
    Region {
        path: Vec<String>,
        calls: u64,
        wall_ns: u64,
        self_wall_ns: u64,
        /// Says nothing of the job unless `samples_status` is `ok`.
        #[serde(deserialize_with = "zero_if_null")]
        samples: u64,
        #[serde(default)]
        samples_status: String,
        #[serde(deserialize_with = "zero_if_null")]
        self_samples: u64,
        counters: Counters,
        self_counters: Counters,
        /// False for a Python `with` block that awaits or yields: its samples are only its children's.
        #[serde(default = "is_so_by_default")]
        has_all_samples: bool,
    }

    /// What a session is doing.
    Status {
        session: String,
        last_window: Option<u32>,
        agents: Vec<Agent>,
        warnings: Vec<String>,
    }

    /// One agent of a session.
    Agent {
        host: String,
        pid: u32,
        rank: Option<u32>,
        state: String,
    }
}
