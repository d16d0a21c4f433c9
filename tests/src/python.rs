//! The wheel, built and installed where any user can run it.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use crate::stage::NATIVE;
use crate::{BUILD_TIMEOUT, Ran, have, repository, staged};

/// The directory where `tests/install-tools` puts the tools that are no Debian packages.
pub fn tools() -> PathBuf {
    let default = || format!("/var/tmp/perftap-test-tools-{}", nix::unistd::geteuid()).into();
    std::env::var_os("PERFTAP_TEST_TOOLS").map_or_else(default, PathBuf::from)
}

/// The interpreter of one of conda-forge's environments, such as `pythons/3.9` or `torch`; `None`, with the
/// test skipped, if it is not installed.
pub fn conda_python(environment: &str) -> Option<String> {
    let path = tools().join(environment).join("bin/python3");
    have(path.exists(), &format!("conda-forge's {environment}")).then(|| path.display().to_string())
}

/// An environment that has the wheel, and borrows numpy, pandas and nvtx.
static ENVIRONMENT: LazyLock<Option<String>> = LazyLock::new(|| {
    let (tools, environment) = (tools().join("numpy/bin"), staged("environment"));
    tools.join("maturin").exists().then(|| {
        let script = r#"set -e; umask 022
            site='import sysconfig; print(sysconfig.get_path("purelib"))'
            "$1/maturin" build --quiet --release --out "$2-wheel"
            "$1/python3" -m venv --without-pip "$2"
            "$1/pip" install --quiet --no-index --ignore-installed --no-warn-script-location --prefix "$2" "$2"-wheel/*.whl
            "$1/python3" -c "$site" > "$("$2/bin/python3" -c "$site")/tools.pth""#;
        let mut install = Command::new("sh");
        install.args(["-c", script, "sh"]).arg(tools).arg(&environment).current_dir(repository());
        NATIVE.once("environment", || {
            let ran = Ran::of(&mut install, BUILD_TIMEOUT);
            assert_eq!(ran.status, 0, "{}", ran.err);
        });
        format!("{environment}/bin/python3")
    })
});

/// An interpreter that can import perftap; `None`, with the test skipped, if there is none.
pub fn python() -> Option<&'static str> {
    have(ENVIRONMENT.is_some(), "maturin");
    ENVIRONMENT.as_deref()
}
