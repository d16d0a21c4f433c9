//! Sets the variables by which CUDA, ROCm and OpenCL load perftap's tracers. Another profiler that has set one of
//! them keeps its runtime.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use perftap_common::gpu::counter_sets;
use perftap_common::settings::{self, Variables};
use perftap_gpu::rocm::sdk::SONAME;

use super::trial::{self, OPENCL_LAYERS, Trial};
use crate::support::console;
use crate::support::shared_library::{self, GPU_LIBRARY, ROCM_LIBRARY};

const CUDA_TOOL: &str = "CUDA_INJECTION64_PATH";
const ROCM_TOOLS: &str = "ROCP_TOOL_LIBRARIES";
/// The runtime loads the SDK from this path, so that a job which changes its search path still finds it.
const ROCM_SDK: &str = "ROCPROFILER_REGISTER_LIBRARY";

/// The device through which ROCm reaches its GPUs.
const KFD: &str = "/dev/kfd";

/// Tells the agent of the tracing in `variables`, and returns what the job's environment needs besides.
pub fn prepare(variables: &mut Variables, counter_sets: &[Vec<String>]) -> Vec<(&'static str, OsString)> {
    let mut obstacles = Vec::new();
    let mut environment = match shared_library::unpack() {
        Ok(library) => inject(&library, &mut obstacles),
        Err(error) => {
            obstacles.push(format!("no GPU is traced: {error}"));
            Vec::new()
        }
    };
    if !counter_sets.is_empty() && environment.iter().all(|(name, _)| *name != ROCM_TOOLS) {
        obstacles.push(format!(
            "the counters of a GPU are collected only through ROCm 7's {SONAME}, which is not in use"
        ));
    }
    for obstacle in &obstacles {
        console::tell(obstacle);
    }
    variables.set(settings::GPU, "1");
    variables.set(settings::GPU_OBSTACLES, obstacles.join("\n"));
    variables.set(settings::GPU_COUNTERS, counter_sets::spell(counter_sets));
    // The tracers read these, and the job of an outside agent may have none of perftap's variables.
    for name in [settings::GPU_COUNTERS, settings::SECCOMP, settings::SECCOMP_SPARES_READERS] {
        environment.push((name, variables.get(name).unwrap_or_default().into()));
    }
    environment
}

fn inject(agent_library: &Path, obstacles: &mut Vec<String>) -> Vec<(&'static str, OsString)> {
    let tracers = agent_library.with_file_name(GPU_LIBRARY);
    let taken = |runtime: &str, variable: &str| {
        let tool = other_entries(variable).into_iter().next()?;
        Some(format!(
            "{runtime} is not traced, since {variable} names another profiler, {}; unset it",
            tool.display()
        ))
    };
    // Any number of layers can be stacked.
    let layers = other_entries(OPENCL_LAYERS).into_iter().chain([tracers.clone()]);
    let mut environment = Vec::from_iter(env::join_paths(layers).ok().map(|layers| (OPENCL_LAYERS, layers)));
    match taken("CUDA", CUDA_TOOL) {
        Some(obstacle) => obstacles.push(obstacle),
        None => environment.push((CUDA_TOOL, tracers.into())),
    }
    if let Some(obstacle) = taken("ROCm", ROCM_TOOLS) {
        obstacles.push(obstacle);
        return environment;
    }
    match find_rocm_sdk() {
        Ok(Some(sdk)) => {
            environment.extend([
                (ROCM_TOOLS, agent_library.with_file_name(ROCM_LIBRARY).into()),
                (ROCM_SDK, sdk.into()),
            ]);
        }
        Ok(None) => {}
        Err(why) => obstacles.push(format!("ROCm is not traced, since {why}")),
    }
    environment
}

/// Returns the libraries in a variable that are not perftap's own.
fn other_entries(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list)
        .filter(|entry| !entry.as_os_str().is_empty() && !shared_library::is_ours(entry))
        .collect()
}

/// Returns the path of rocprofiler-sdk 1, or `None` if the machine has neither that nor an AMD GPU. A runtime that is
/// given a tool aborts the job unless it can load the SDK, so that is tried first.
pub fn find_rocm_sdk() -> Result<Option<PathBuf>, String> {
    let search_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let roots =
        env::var_os("ROCM_PATH").map(PathBuf::from).into_iter().chain(["/opt/rocm".into(), "/usr".into()]);
    let directories =
        env::split_paths(&search_path).chain(roots.flat_map(|root| [root.join("lib"), root.join("lib64")]));
    let chosen = env::var_os(ROCM_SDK).filter(|path| !path.is_empty()).map(PathBuf::from);
    let mut candidates =
        directories.filter(|directory| directory.is_absolute()).map(|directory| directory.join(SONAME));
    match chosen.or_else(|| candidates.find(|path| path.exists())) {
        Some(path) => trial::run(Trial::Rocm, Some(&path)).map(|_| Some(path)),
        None if Path::new(KFD).exists() => {
            Err(format!("{SONAME} was not found; install ROCm 7, or set ROCM_PATH"))
        }
        None => Ok(None),
    }
}
