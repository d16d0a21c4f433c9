//! The sysctls of the guest that this process runs in.

use std::fs;
use std::sync::Mutex;

#[derive(Clone)]
pub struct Setting {
    pub name: String,
    pub value: String,
}

/// The values that tests have overwritten, oldest first.
static OVERWRITTEN: Mutex<Vec<Setting>> = Mutex::new(Vec::new());

fn path(name: &str) -> String {
    format!("/proc/sys/{}", name.replace('.', "/"))
}

/// Sets a sysctl such as `kernel.perf_event_paranoid`, until the next test enters the guest.
#[track_caller]
pub fn set_sysctl(name: &str, value: &str) {
    assert!(crate::is_in_guest(), "only a guest's sysctls may be changed");
    let previous = fs::read_to_string(path(name)).unwrap_or_else(|error| panic!("{name}: {error}"));
    fs::write(path(name), value).unwrap_or_else(|error| panic!("{name} = {value}: {error}"));
    OVERWRITTEN.lock().unwrap().push(Setting { name: name.into(), value: previous });
}

/// Undoes what earlier tests have set in this boot, and sets `settings`.
pub fn replace_all(settings: &[Setting]) {
    let overwritten = std::mem::take(&mut *OVERWRITTEN.lock().unwrap());
    for setting in overwritten.iter().rev() {
        fs::write(path(&setting.name), &setting.value).unwrap();
    }
    for setting in settings {
        set_sysctl(&setting.name, &setting.value);
    }
}
