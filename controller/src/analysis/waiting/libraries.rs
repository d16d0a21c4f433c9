//! Recognises the frames of system libraries, language runtimes and the libraries that parallel jobs wait in.

use perftap_common::python::is_interpreter_name;

use crate::analysis::model::FrameView;

const SYSTEM_MODULES: [&str; 10] = [
    "libc.",
    "libc-",
    "libc++",
    "libpthread",
    "libstdc++",
    "libgcc_s",
    "librt.",
    "ld-",
    "[vdso]",
    "[kernel]",
];

/// The standard libraries of C++, Rust and Go, and libuv, are often linked into the program.
const SYSTEM_NAMES: [&str; 14] = [
    "std::",
    "<std::",
    "core::",
    "<core::",
    "__gthread",
    "runtime.",
    "runtime/",
    "syscall.",
    "os.",
    "net.",
    "sync.",
    "internal/",
    "uv_",
    "[waiting for",
];

/// The runtimes and the drivers of GPUs. A stack keeps their frames, other than the innermost that tracing has added.
const GPU_MODULES: [&str; 13] = [
    "libcuda.",
    "libcudart",
    "libcupti",
    "libnvidia-",
    "libamdhip",
    "libamdocl",
    "libhsa-runtime",
    "librocprofiler",
    "libOpenCL",
    "libpocl",
    "libigdrcl",
    "libRusticlOpenCL",
    "libperftap-gpu",
];

/// CUDA's runtime is often linked into the program, where only these names of functions tell it apart.
const GPU_FUNCTIONS: [&str; 3] = ["__cuda", "__device_stub__", "libcudart_static"];

const OPENMP_MODULES: [&str; 4] = ["libgomp", "libomp", "libiomp", "libnvomp"];

/// A library in which a rank waits for others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParallelLibrary {
    Mpi,
    /// Gloo, NCCL, RCCL, or PyTorch's layer above them.
    Collectives,
    /// The job's own parallel regions are called from here, so only this library's own code is a wait.
    OpenMp,
}

pub fn is_system(frame: &FrameView<'_>) -> bool {
    !frame.is_python
        && (has_prefix(frame.module, &SYSTEM_MODULES)
            || has_prefix(frame.name, &SYSTEM_NAMES)
            || frame.name == "_start"
            || frame.file.is_some_and(|file| has_prefix(file, &["/usr/include/", "/rustc/"])))
}

/// Whether the frame is in a GPU's runtime or its driver, or in a tracer of those.
pub fn is_gpu_runtime(frame: &FrameView<'_>) -> bool {
    let is_cuda_call =
        frame.name.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(char::is_uppercase));
    !frame.is_python
        && (is_cuda_call || has_prefix(frame.module, &GPU_MODULES) || has_prefix(frame.name, &GPU_FUNCTIONS))
}

/// Whether the frame is native code that only runs Python's frames, or binds a function to Python.
pub fn is_interpreter(frame: &FrameView<'_>) -> bool {
    !frame.is_python && (is_interpreter_name(frame.module.as_bytes()) || frame.name.contains("pybind11::"))
}

pub fn is_in_python_standard_library(frame: &FrameView<'_>) -> bool {
    let is_standard = |file: &str| {
        file.starts_with("<frozen ") || file.contains("/lib/python3") || file.contains("/lib64/python3")
    };
    frame.is_python && frame.file.is_some_and(is_standard) && !is_in_python_package(frame)
}

fn is_in_python_package(frame: &FrameView<'_>) -> bool {
    frame.file.is_some_and(|file| file.contains("/site-packages/") || file.contains("/dist-packages/"))
}

/// Whether a library has compiled the code of this file from a string, as pyopencl does for a kernel's launcher. Such
/// a name is in angle brackets, as are those of code that the user has typed.
fn is_generated_python(file: &str) -> bool {
    const TYPED: [&str; 4] = ["<string>", "<stdin", "<ipython-input-", "<python-input-"];
    file.starts_with('<') && !has_prefix(file, &TYPED)
}

pub fn is_users_python(frame: &FrameView<'_>) -> bool {
    frame.is_python
        && !is_in_python_standard_library(frame)
        && !is_in_python_package(frame)
        && !frame.file.is_some_and(is_generated_python)
}

pub fn parallel_library(frame: &FrameView<'_>) -> Option<ParallelLibrary> {
    if frame.is_python {
        let is_collective = frame.file?.ends_with("torch/distributed/distributed_c10d.py");
        let is_query = ["get_", "is_", "_"].iter().any(|prefix| frame.name.starts_with(prefix));
        return (is_collective && !is_query).then_some(ParallelLibrary::Collectives);
    }
    let is_torch_wait = frame.name.starts_with("c10d::") && frame.bare_name().ends_with("::wait");
    if frame.module.starts_with("libmpi") || mpi_call(frame).is_some() {
        Some(ParallelLibrary::Mpi)
    } else if is_torch_wait
        || frame.name.starts_with("gloo::")
        || has_prefix(frame.module, &["libnccl", "librccl", "libgloo"])
    {
        Some(ParallelLibrary::Collectives)
    } else {
        has_prefix(frame.module, &OPENMP_MODULES).then_some(ParallelLibrary::OpenMp)
    }
}

/// Returns the standard's name for a frame of MPI's C interface.
pub fn mpi_call<'a>(frame: &FrameView<'a>) -> Option<&'a str> {
    Some(frame.name.strip_prefix('P').unwrap_or(frame.name))
        .filter(|name| name.starts_with("MPI_") && !frame.is_python)
}

fn has_prefix(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_that_a_library_has_generated_is_told_from_typed_code() {
        let files = [
            "<generated: 'invoker'>",
            "<attrs generated init>",
            "<string>",
            "<stdin>",
            "<ipython-input-3>",
            "a.py",
        ];
        assert_eq!(files.map(is_generated_python), [true, true, false, false, false, false]);
    }
}
