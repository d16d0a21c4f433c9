//! Takes times, and prints their medians and spreads.

use std::borrow::Borrow;
use std::time::Instant;

use perftap_tests::Lab;

pub fn cpus() -> usize {
    std::thread::available_parallelism().unwrap().get()
}

pub fn milliseconds(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1e3
}

/// Returns the seconds that `perftap ARGUMENTS` takes, and its peak memory in MiB.
pub fn time_and_peak(lab: &Lab, arguments: &str) -> (f64, f64) {
    let script = "import resource, subprocess, sys, time; began = time.monotonic(); \
                  subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); \
                  print(time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)";
    let printed = lab.sh(&format!("python3 -c '{script}' perftap {arguments}")).out;
    let (seconds, mib) = printed.trim().split_once(' ').unwrap();
    (seconds.parse().unwrap(), mib.parse().unwrap())
}

pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

/// The median, between the bounds of its 95% confidence interval. The bounds are order statistics, so no distribution is assumed.
pub fn median_with_confidence(values: &[f64]) -> [f64; 3] {
    let margin = 1.96 * 0.5 / (values.len() as f64).sqrt();
    [0.5 - margin, 0.5, 0.5 + margin].map(|share| quantile(values, share))
}

/// The median, and the range in brackets.
pub fn spread(values: impl IntoIterator<Item = impl Borrow<f64>>, decimals: usize) -> String {
    let values: Vec<f64> = values.into_iter().map(|value| *value.borrow()).collect();
    let [least, median, most] = [0.0, 0.5, 1.0].map(|share| quantile(&values, share));
    format!("{median:.decimals$} ({least:.decimals$} to {most:.decimals$})")
}

/// The spread of the ratios within rounds.
pub fn ratios(ours: &[f64], theirs: &[f64], decimals: usize) -> String {
    spread(ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs), decimals)
}

/// Prints the figures of two rivals, which were taken in the same rounds, and their ratios.
pub fn compare(what: &str, ours: &[f64], theirs: &[f64], decimals: usize) {
    let ratios = ratios(ours, theirs, 3);
    println!("  {what}: {} against {}, {ratios}×", spread(ours, decimals), spread(theirs, decimals));
}
