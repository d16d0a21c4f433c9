//! `tests/hosts/gpu_job.c` on PoCL, and on the stand-ins for CUDA and ROCm.

use std::path::PathBuf;

use serde_json::Value;

use crate::stage::{NATIVE, create_public_directory};
use crate::{Job, Lab, Window, have, staged, tools};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Runtime {
    OpenCl,
    /// This has the version in CUPTI's soname.
    Cuda(&'static str),
    Rocm,
}

impl Runtime {
    pub const CUDA: Self = Self::Cuda("13");
    pub const STAND_INS: [Self; 2] = [Self::CUDA, Self::Rocm];
    pub const ALL: [Self; 3] = [Self::OpenCl, Self::CUDA, Self::Rocm];

    /// Returns false, with the test skipped, if the runtime is not installed.
    pub fn is_installed(self) -> bool {
        match self {
            Self::OpenCl => have(PathBuf::from("/etc/OpenCL/vendors/pocl.icd").exists(), "PoCL"),
            Self::Cuda(version) => have(wheels(version).exists(), "NVIDIA's wheels"),
            Self::Rocm => true,
        }
    }

    /// Builds the job, and returns the variables that it needs and its path.
    pub fn job(self) -> (String, String) {
        let name = format!("{self:?}").replace(['(', ')', '"'], "");
        let (program, directory) = (format!("{name}/gpu_job"), staged(&name));
        create_public_directory(directory.as_ref());
        let build = |soname: &str, file, flags: &str| {
            let library = format!("{name}/{soname}");
            NATIVE.compile(&library, file, "cc", &format!("-shared -fPIC -Wl,-soname,{soname} {flags}"));
            format!("{library} -Wl,-rpath,{directory}")
        };
        let (variables, libraries) = match self {
            Self::OpenCl => ("POCL_CACHE_DIR=$PWD/pocl".into(), "gpu_opencl.c -lOpenCL".into()),
            Self::Cuda(version) => {
                let wheels = wheels(version);
                let real = format!("$(echo {}/*/lib/libcupti.so.{version})", wheels.display());
                let flags = format!(r#"{} -DREAL_CUPTI=\"{real}\""#, includes(version));
                // One file is both libraries. The job has loaded it as the driver, and the link names it as CUPTI.
                let driver = build("libcuda.so.1", "gpu_cuda.c", &flags);
                let link = format!("{name}/libcupti.so.{version}");
                NATIVE.once(&link, || std::os::unix::fs::symlink("libcuda.so.1", staged(&link)).unwrap());
                (format!("PERFTAP_CUPTI={}", staged(&link)), driver)
            }
            Self::Rocm => {
                (format!("LD_LIBRARY_PATH={directory}"), build("librocprofiler-sdk.so.1", "gpu_rocm.c", ""))
            }
        };
        NATIVE.compile(&program, "gpu_job.c", "cc", &libraries);
        (variables, staged(&program))
    }

    /// Starts the job with `variables` under `perftap run OPTIONS`, and waits until it is ready.
    pub fn run(self, lab: &Lab, variables: &str, options: &str) -> Job {
        let (needed, program) = self.job();
        lab.run_with(&format!("{needed} {variables}"), &format!("{options} -- {program}"))
    }
}

fn wheels(version: &str) -> PathBuf {
    tools().join("cuda").join(version).join("nvidia")
}

fn includes(version: &str) -> String {
    format!("$(printf -- '-isystem %s ' {}/*/include)", wheels(version).display())
}

/// Builds the stand-in for NVML, and returns the variable that finds it.
pub fn nvml() -> String {
    create_public_directory(staged("nvml").as_ref());
    NATIVE.compile(
        "nvml/libnvidia-ml.so.1",
        "gpu_nvml.c",
        "cc",
        &format!("-shared -fPIC {}", includes("13")),
    );
    format!("LD_LIBRARY_PATH={}:$PWD", staged("nvml"))
}

/// Runs `test` with a new lab for each of the runtimes that is installed.
pub fn each_runtime(runtimes: impl IntoIterator<Item = Runtime>, test: impl Fn(&Lab, Runtime)) {
    for runtime in runtimes.into_iter().filter(|runtime| runtime.is_installed()) {
        println!("on {runtime:?}");
        test(&Lab::new(), runtime);
    }
}

impl Window {
    /// One of the lists in the window's `gpu`.
    pub fn gpu_list(&self, field: &str) -> &[Value] {
        self["gpu"][field].as_array().unwrap_or_else(|| panic!("no GPU: {}", self.warnings()))
    }

    /// The one device's time of some kind, such as `idle_ns`.
    pub fn device_ns(&self, field: &str) -> u64 {
        let [device] = self.gpu_list("devices") else { panic!("{}: {}", self["gpu"], self.warnings()) };
        device[field].as_u64().unwrap()
    }

    /// The kernel whose name begins with `name`, or null.
    pub fn kernel(&self, name: &str) -> &Value {
        let mut kernels = self.gpu_list("kernels").iter();
        kernels.find(|kernel| kernel["name"].as_str().unwrap().starts_with(name)).unwrap_or(&Value::Null)
    }

    pub fn kernel_calls(&self, name: &str) -> u64 {
        self.kernel(name)["calls"].as_u64().unwrap_or(0)
    }

    pub fn kernel_ns(&self, name: &str) -> u64 {
        self.kernel(name)["time_ns"].as_u64().unwrap_or(0)
    }
}
