//! The benchmarks behind `docs/performance.md`. Run them with nothing else on the machine:
//!
//!     cargo run --release -p perftap-tests --bin bench [GROUP or NAME...]

mod days;
mod figures;
mod gpu;
mod overhead;
mod perf;
mod python;
mod regions;
mod scale;
mod starts;
mod synthetic;
mod threads;
mod versus;
mod waiting;

/// Each benchmark's group, name and function.
const BENCHMARKS: &[(&str, &str, fn())] = &[
    ("versus", "armed", versus::armed),
    ("versus", "answer", versus::answer),
    ("versus", "cost", versus::cost),
    ("versus", "size", versus::size),
    ("versus", "slowdown", versus::slowdown),
    ("versus", "unarmed", starts::unarmed),
    ("versus", "loss", versus::loss),
    ("overhead", "idle", overhead::idle),
    ("overhead", "script", overhead::script),
    ("overhead", "programs", overhead::real_programs),
    ("overhead", "kill", overhead::kill),
    ("overhead", "amdsys", overhead::amdsys),
    ("overhead", "windows", overhead::windows),
    ("overhead", "hour", overhead::hour),
    ("overhead", "regions", regions::cost),
    ("overhead", "threads", threads::cost),
    ("python", "frames", python::accuracy),
    ("python", "pytorch", python::pytorch),
    ("python", "stop", python::stop),
    ("python", "py-spy", python::slowdown),
    ("waiting", "dump", waiting::dump),
    ("waiting", "off-cpu", waiting::off_cpu),
    ("gpu", "launch", gpu::launch),
    ("gpu", "million", gpu::million),
    ("scale", "skew", scale::skew),
    ("scale", "nodes", scale::nodes),
    ("scale", "agents", starts::agents),
    ("scale", "merging", scale::merging),
    ("scale", "page", scale::page),
    ("scale", "alarms", scale::alarms),
    ("days", "many", days::many),
    ("days", "changes", days::alarms),
];

fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).collect();
    let is_known =
        |word: &&String| BENCHMARKS.iter().any(|(group, name, _)| [group, name].contains(&&word.as_str()));
    if let Some(unknown) = chosen.iter().find(|word| !is_known(word)) {
        eprintln!("there is no benchmark {unknown:?}; choose groups or names from:");
        for (group, name, _) in BENCHMARKS {
            eprintln!("  {group:8}{name}");
        }
        std::process::exit(2);
    }
    for (group, name, benchmark) in BENCHMARKS {
        if chosen.is_empty() || chosen.iter().any(|word| word == group || word == name) {
            println!("\n{name}");
            benchmark();
        }
    }
}
