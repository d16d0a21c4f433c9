//! Finds the device whose time is spent differently from the others'.

use crate::analysis::model::{DeviceTime, TracedDevice};

/// A share must differ from the others' median by this much.
const MIN_DIFFERENCE: f64 = 0.1;

/// A device is compared only if at least this share of its time was seen.
const MIN_SEEN: f64 = 0.5;

type PartOf = fn(&DeviceTime) -> u64;

/// The shares that are compared. Devices that wait for a slow one spend the time in communication, so that is not
/// where the cause shows.
const KINDS: [(&str, PartOf); 3] =
    [("compute", |time| time.compute_ns), ("idle", |time| time.idle_ns), ("copies", |time| time.copy_ns)];

pub struct Outlier {
    /// An index into the devices.
    pub device: usize,
    pub kind: &'static str,
    /// The device's share of the time that was seen, and the median of the others'.
    pub share: f64,
    pub median: f64,
}

pub fn find(devices: &[TracedDevice]) -> Option<Outlier> {
    let seen_ns = |time: &DeviceTime| (time.total_ns() - time.unseen_ns) as f64;
    let mut best: Option<(f64, Outlier)> = None;
    for (kind, part_of) in KINDS {
        let times = devices.iter().map(|device| &device.time).enumerate();
        let compared = times.filter(|(_, time)| seen_ns(time) > MIN_SEEN * time.total_ns() as f64);
        let mut shares: Vec<(usize, f64)> =
            compared.map(|(index, time)| (index, part_of(time) as f64 / seen_ns(time))).collect();
        shares.sort_by(|one, other| one.1.total_cmp(&other.1));
        let [lowest, .., highest] = shares[..] else { return None };
        // Of two devices neither is the odd one, so the one with more is named.
        let candidates = [(highest, &shares[..shares.len() - 1]), (lowest, &shares[1..])];
        for ((device, share), others) in candidates.into_iter().take(shares.len() - 1) {
            let median = others[(others.len() - 1) / 2].1.midpoint(others[others.len() / 2].1);
            // A later kind must differ clearly more, since one share's gain is another's loss.
            let needed =
                best.as_ref().map_or(MIN_DIFFERENCE, |(difference, _)| difference + MIN_DIFFERENCE / 2.0);
            if (share - median).abs() >= needed {
                best = Some(((share - median).abs(), Outlier { device, kind, share, median }));
            }
        }
    }
    best.map(|(_, outlier)| outlier)
}
