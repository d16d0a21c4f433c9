//! Finds CUDA's driver and CUPTI.
//!
//! Two copies of CUPTI in one process fight over the driver, so one that the job has loaded always comes first.

use std::ffi::{c_char, c_int, c_void};
use std::path::{Path, PathBuf};

use perftap_common::settings;

use crate::functions;
use crate::loader::{self, Library};

pub const DRIVER: &str = "libcuda.so.1";

/// CUPTI's sonames, the newest first, each with the least major version of the driver that it needs.
const SONAMES: [(&str, c_int); 3] =
    [("libcupti.so.13", 13), ("libcupti.so.12", 12), ("libcupti.so.11.8", 11)];

/// The values of `cuptiGetVersion` from CUDA 11.8 to 12.9, and in CUDA 13. The records of others may differ.
const KNOWN_VERSIONS: [std::ops::Range<u32>; 2] = [18..30, 130_000..140_000];

/// The places of CUPTI, from the directory of CUDA's runtime in a toolkit or a wheel.
const NEAR_RUNTIME: [&str; 4] =
    [".", "../../cuda_cupti/lib", "../extras/CUPTI/lib64", "../../../extras/CUPTI/lib64"];

pub type Subscriber = *mut c_void;
pub type CallCallback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);
pub type RequestCallback = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
pub type ReturnCallback = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);
/// Turns the activity records of one function on or off.
pub type EnableFunction = unsafe extern "C" fn(u32, u8) -> i32;

functions! {
    pub struct Driver {
        cuDriverGetVersion(*mut c_int);
        cuDeviceGetCount(*mut c_int);
        cuDeviceGetName(*mut c_char, c_int, c_int);
        cuDeviceGetUuid_v2(*mut [u8; 16], c_int);
        cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
        cuDevicePrimaryCtxGetState(c_int, *mut u32, *mut c_int);
    }
}

functions! {
    pub struct Functions {
        cuptiGetVersion(*mut u32);
        cuptiGetTimestamp(*mut u64);
        cuptiGetResultString(i32, *mut *const c_char);
        cuptiGetCallbackName(u32, u32, *mut *const c_char);
        cuptiSubscribe(*mut Subscriber, CallCallback, *mut c_void);
        cuptiUnsubscribe(Subscriber);
        cuptiEnableCallback(u32, Subscriber, u32, u32);
        cuptiActivityRegisterCallbacks(RequestCallback, ReturnCallback);
        cuptiActivityEnable(u32);
        cuptiActivityDisable(u32);
        cuptiActivityFlushAll(u32);
        cuptiActivityGetNextRecord(*mut u8, usize, *mut *const u8);
        cuptiActivityGetNumDroppedRecords(*mut c_void, u32, *mut usize);
    }
}

pub struct Cupti {
    pub functions: Functions,
    /// From CUDA 12.5 on, these are the functions for the driver's calls and for the runtime's.
    pub enable_function: Option<[EnableFunction; 2]>,
    pub path: PathBuf,
}

pub fn loaded_driver() -> Option<Driver> {
    // SAFETY: the signatures are those of `cuda.h`.
    unsafe { Driver::of(Library::loaded(Path::new(DRIVER))?) }.ok()
}

impl Cupti {
    /// The error is the cause and the remedy.
    pub fn find(driver: &Driver) -> Result<Self, String> {
        let mut version = 0;
        // SAFETY: the pointer is writable, and the call needs no initialized driver.
        unsafe { (driver.cuDriverGetVersion)(&raw mut version) };
        let (path, library) = load(version / 1000)?;
        let describe = |why: String| {
            format!(
                "{} cannot be used, since {why}; set {} to the CUPTI of CUDA 11.8 to 13",
                path.display(),
                settings::CUPTI
            )
        };
        // SAFETY: the signatures are those of `cupti.h`, and the process has the driver.
        unsafe {
            let functions = Functions::of(library).map_err(describe)?;
            let mut version = 0;
            (functions.cuptiGetVersion)(&raw mut version);
            if !KNOWN_VERSIONS.iter().any(|known| known.contains(&version)) {
                return Err(describe(format!("the records of its version {version} are not known")));
            }
            let enable = |name| library.function::<EnableFunction>(name).ok();
            let enable_function =
                enable("cuptiActivityEnableDriverApi").zip(enable("cuptiActivityEnableRuntimeApi"));
            Ok(Self { functions, enable_function: enable_function.map(Into::into), path })
        }
    }

    pub fn describe_error(&self, status: i32) -> String {
        let mut name = std::ptr::null();
        // SAFETY: the pointer is writable, and CUPTI leaves it null or sets it to a static string.
        let name = unsafe {
            (self.functions.cuptiGetResultString)(status, &raw mut name);
            loader::text(name)
        };
        format!("{} has failed with error {status}, {name}", self.path.display())
    }
}

fn load(driver_major: c_int) -> Result<(PathBuf, Library), String> {
    let chosen = std::env::var_os(settings::CUPTI).filter(|path| !path.is_empty()).map(PathBuf::from);
    if let Some(path) = loader::find_loaded("libcupti.so").or(chosen) {
        // SAFETY: the job or its user has chosen this library.
        let library =
            unsafe { Library::load(&path) }.map_err(|why| format!("{why}; correct {}", settings::CUPTI))?;
        return Ok((path, library));
    }
    for path in candidates(driver_major) {
        // SAFETY: the library is the vendor's, in a place where that installs it.
        if let Ok(library) = unsafe { Library::load(&path) } {
            return Ok((loader::find_loaded("libcupti.so").unwrap_or(path), library));
        }
    }
    Err(format!(
        "no CUPTI was found that suits the driver; install it, as with `pip install nvidia-cuda-cupti`, and set {} to \
         its libcupti.so",
        settings::CUPTI
    ))
}

fn candidates(driver_major: c_int) -> Vec<PathBuf> {
    let mut directories = Vec::new();
    if let Some(runtime) = loader::find_loaded("libcudart.so") {
        directories.extend(NEAR_RUNTIME.map(|place| runtime.with_file_name(place)));
    }
    // An empty directory leaves the search to the dynamic linker.
    directories.push(PathBuf::new());
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    for toolkit in toolkits.chain(["/usr/local/cuda".into()]) {
        directories.extend(["lib64", "extras/CUPTI/lib64"].map(|place| toolkit.join(place)));
    }
    let mut paths = Vec::new();
    for directory in directories {
        let suitable = SONAMES.iter().filter(|(_, major)| *major <= driver_major);
        paths.extend(suitable.map(|(soname, _)| directory.join(soname)));
    }
    paths
}
