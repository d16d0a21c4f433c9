//! Tries a vendor's library in a process of its own. Some crash where there is no driver, and a driver can hang.

use std::ffi::c_char;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use perftap_gpu::cuda::library::{self, Cupti};
use perftap_gpu::functions;
use perftap_gpu::loader::{self, Library, written_text};
use perftap_gpu::rocm::sdk::{self, Sdk};

use super::devices::Devices;
use crate::launch::hidden_verb;
use crate::support::shared_library::GPU_LIBRARY;

pub const OPENCL_LAYERS: &str = "OPENCL_LAYERS";

const TIMEOUT: Duration = Duration::from_secs(20);

/// The child writes one of these, and then its text. A library may have written something before.
const WORKS: &str = "\nperftap: works: ";
const FAILS: &str = "\nperftap: fails: ";

#[derive(Clone, Copy)]
pub enum Trial {
    Cuda,
    Rocm,
    OpenCl,
    Figures,
}

impl Trial {
    const ALL: [Self; 4] = [Self::Cuda, Self::Rocm, Self::OpenCl, Self::Figures];

    fn name(self) -> &'static str {
        match self {
            Self::Cuda => "CUDA",
            Self::Rocm => "rocprofiler-sdk",
            Self::OpenCl => "OpenCL",
            Self::Figures => "NVML",
        }
    }
}

/// Returns what works, or else the cause and the remedy. `library` is ROCm's SDK, or perftap's layer for OpenCL.
pub fn run(trial: Trial, library: Option<&Path>) -> Result<String, String> {
    let mut command = hidden_verb::command("gpu-trial");
    command.arg(trial.name()).args(library).env_remove("LD_PRELOAD");
    if let (Trial::OpenCl, Some(layer)) = (trial, library) {
        command.env(OPENCL_LAYERS, layer);
    }
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let mut child = spawned.map_err(|error| format!("{} could not be tried: {error}", trial.name()))?;
    let stdout = child.stdout.take();
    let (sender, receiver) = mpsc::channel();
    // The thread has ended when the scope does, so the caller may still fork.
    let output = std::thread::scope(|scope| {
        scope.spawn(move || sender.send(stdout.map(io::read_to_string)));
        let output = receiver.recv_timeout(TIMEOUT);
        let _ = child.kill();
        output
    });
    let _ = child.wait();
    let output = output.ok().flatten().and_then(Result::ok).unwrap_or_default();
    match (output.split_once(WORKS), output.split_once(FAILS)) {
        (Some((_, text)), _) => Ok(text.into()),
        (_, Some((_, why))) => Err(why.into()),
        _ => Err(format!("{} has crashed or hung when it was tried; check its installation", trial.name())),
    }
}

/// Makes the trial in this process, and returns what the parent expects to read.
pub fn serve(name: &str, library: Option<&Path>) -> String {
    let outcome = match (Trial::ALL.into_iter().find(|trial| trial.name() == name), library) {
        (Some(Trial::Cuda), _) => try_cuda(),
        (Some(Trial::Rocm), Some(path)) => try_rocm(path),
        (Some(Trial::OpenCl), _) => try_opencl(),
        (Some(Trial::Figures), _) => try_figures(),
        _ => Err(format!("there is no trial {name:?}")),
    };
    match outcome {
        Ok(text) => format!("{WORKS}{text}"),
        Err(why) => format!("{FAILS}{why}"),
    }
}

fn try_cuda() -> Result<String, String> {
    // SAFETY: the library is NVIDIA's driver.
    unsafe { Library::load(Path::new(library::DRIVER)) }.map_err(|_| "there is no NVIDIA driver")?;
    let driver = library::loaded_driver().ok_or("the NVIDIA driver is older than CUDA 11.8; upgrade it")?;
    // A job often brings a copy of its own, which this process cannot know of.
    Ok(match Cupti::find(&driver) {
        Ok(cupti) => format!("through the job's CUPTI, or else {}", cupti.path.display()),
        Err(_) => {
            "for a job that brings its own CUPTI, as PyTorch does; for any other, set PERFTAP_CUPTI".into()
        }
    })
}

fn try_rocm(path: &Path) -> Result<String, String> {
    functions! {
        struct Versioned {
            rocprofiler_get_version(*mut u32, *mut u32, *mut u32);
        }
    }
    let unusable = |why: String| format!("{} cannot be used: {why}", path.display());
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the library is AMD's, the signatures are those of its header, and only the first function is called.
    unsafe {
        let library = Library::load(path).map_err(unusable)?;
        (Versioned::of(library).map_err(unusable)?.rocprofiler_get_version)(
            &raw mut major,
            &raw mut minor,
            &mut 0,
        );
        if major != sdk::MAJOR_VERSION {
            return Err(unusable(format!(
                "it has version {major}.{minor}, and perftap needs that of ROCm 7"
            )));
        }
        Sdk::of(library).map_err(unusable)?;
    }
    Ok(String::new())
}

fn try_opencl() -> Result<String, String> {
    functions! {
        struct Loader {
            clGetPlatformIDs(u32, *mut usize, *mut u32);
            clGetPlatformInfo(usize, u32, usize, *mut c_char, *mut usize);
        }
    }
    const PLATFORM_NAME: u32 = 0x0902;
    let (mut platforms, mut count) = ([0; 16], 0);
    // SAFETY: the library is OpenCL's loader, the signatures are the standard's, and each buffer has its size.
    let names: Vec<String> = unsafe {
        let loader =
            Loader::of(Library::load(Path::new("libOpenCL.so.1")).map_err(|_| "there is no OpenCL loader")?)?;
        (loader.clGetPlatformIDs)(platforms.len() as u32, platforms.as_mut_ptr(), &raw mut count);
        let name_of = |platform: &usize| {
            written_text(|buffer, size| {
                (loader.clGetPlatformInfo)(*platform, PLATFORM_NAME, size, buffer, &mut 0)
            })
        };
        platforms.iter().take(count as usize).filter_map(name_of).collect()
    };
    if names.is_empty() {
        return Err("there is no OpenCL platform".into());
    }
    if loader::find_loaded(GPU_LIBRARY).is_none() {
        return Err("libOpenCL.so.1 takes no layers; use the loader of ocl-icd 2.3 or of Khronos".into());
    }
    Ok(names.join(", "))
}

fn try_figures() -> Result<String, String> {
    let devices = Devices::open();
    let readings = devices.read_all();
    let first = readings.first().ok_or_else(|| devices.why_none())?;
    let more = if readings.len() > 1 { format!(" and {} more", readings.len() - 1) } else { String::new() };
    Ok(format!("of {}{more}", first.gpu.name))
}
