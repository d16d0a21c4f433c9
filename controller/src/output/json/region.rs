//! Regions in the JSON.

use serde::Serialize;

use super::availability::{Availability, samples_field};
use super::counter::{CounterJson, CountersJson};
use crate::analysis::{Ipc, RegionSummary, Window};

/// The totals of a region over all threads. The fields without `self_` include the region's children.
#[derive(Serialize)]
pub struct RegionJson<'a> {
    /// The names of the enclosing regions, outermost first, and last the region's own.
    pub path: Vec<&'a str>,
    pub calls: u64,
    pub wall_ns: u64,
    pub self_wall_ns: u64,
    pub samples: Option<u64>,
    pub self_samples: Option<u64>,
    /// The weights of those two, if the window's processes were sampled at different rates.
    #[serde(skip_serializing_if = "Option::is_none")]
    weight: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    self_weight: Option<u64>,
    /// False if the region may have run unobserved, so that its samples are only those of its children.
    pub has_all_samples: bool,
    pub samples_status: Availability,
    pub counters: CountersJson<'a>,
    pub self_counters: CountersJson<'a>,
    #[serde(flatten)]
    pub ipc: IpcJson,
}

/// A region's instructions for each cycle, with its children.
#[derive(Serialize)]
pub struct IpcJson {
    ipc: Option<f64>,
    ipc_status: Availability,
}

impl IpcJson {
    pub fn of(region: &RegionSummary) -> Self {
        let (ipc, ipc_status) = match region.ipc() {
            Some(Ok(Ipc { value, is_scaled: false })) => (Some(value), Availability::Ok),
            Some(Ok(Ipc { value, is_scaled: true })) => (Some(value), Availability::Scaled),
            Some(Err(status)) => (None, Availability::of_status(status)),
            None => (None, Availability::Off),
        };
        Self { ipc, ipc_status }
    }
}

impl<'a> RegionJson<'a> {
    pub fn of(region: &'a RegionSummary, window: &'a Window, window_has_samples: bool) -> Self {
        Self {
            path: window.region_path(region),
            calls: region.calls,
            wall_ns: region.wall_ns,
            self_wall_ns: region.self_wall_ns,
            samples: samples_field(region.sample_count(), window_has_samples),
            self_samples: samples_field(region.self_sample_count(), window_has_samples),
            weight: window.has_mixed_rates().then_some(region.weight),
            self_weight: window.has_mixed_rates().then_some(region.self_weight),
            has_all_samples: region.is_fully_observed,
            samples_status: Availability::of_samples(&region.sample_count()),
            counters: CounterJson::by_name(&region.counters),
            self_counters: CounterJson::by_name(&region.self_counters),
            ipc: IpcJson::of(region),
        }
    }
}
