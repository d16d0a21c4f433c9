//! The verb `lib-path`.

use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::cli::arguments::LibPathArgs;
use crate::output::json::SCHEMA;
use crate::support::failure::{ExitStatus, Outcome};
use crate::support::{console, shared_library};

pub fn lib_path(args: &LibPathArgs) -> Outcome {
    let mut path = shared_library::unpack()?;
    if args.include_dir {
        path.pop();
    }
    if args.format.json {
        console::emit_json(&json!({"schema": SCHEMA, "path": path.to_string_lossy()}))?;
    } else {
        console::emit(|out| out.write_all(&[path.as_os_str().as_bytes(), b"\n"].concat()))?;
    }
    Ok(ExitStatus::SUCCESS)
}
