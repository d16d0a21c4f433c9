//! Finds a file by its build id in the cache, or else asks each server in turn.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, Once, OnceLock, PoisonError};
use std::time::Instant;

use indicatif::ProgressBar;

use super::cache::{Artifact, Cache};
use super::config::{Config, without_login};
use super::transfer::{self, TransferError};
use crate::recording::symbols::types::to_hex;
use crate::support::console;

/// The longest build id that a server accepts.
const MAX_BUILD_ID_BYTES: usize = 64;

/// Whether a lookup may wait for the network.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Downloads {
    Allowed,
    CachedOnly,
}

/// The downloads of one command, which share one time limit. They may run on several threads.
pub struct Client<'a> {
    cache: Option<Cache>,
    /// This is `None` if nothing may be downloaded.
    config: Option<&'static Config>,
    /// The command's own progress bar, which makes way for that of the downloads.
    outer_progress: &'a ProgressBar,
    started: OnceLock<Started>,
    state: Mutex<State>,
}

/// What exists from the first download on.
struct Started {
    deadline: Instant,
    progress: ProgressBar,
}

#[derive(Default)]
struct State {
    /// Several modules can need one file, which is asked for once.
    requests: HashMap<PathBuf, Arc<Once>>,
    notices: BTreeSet<String>,
}

impl<'a> Client<'a> {
    pub fn new(downloads: Downloads, outer_progress: &'a ProgressBar) -> Self {
        static CONFIG: LazyLock<Option<Config>> = LazyLock::new(Config::from_environment);
        Self {
            cache: Cache::from_environment(),
            config: if downloads == Downloads::Allowed { CONFIG.as_ref() } else { None },
            outer_progress,
            started: OnceLock::new(),
            state: Mutex::default(),
        }
    }

    /// Returns what `open` makes of the file. It must refuse a file with another build id, which is then not
    /// kept in the cache.
    pub fn find<T>(
        &self,
        build_id: &[u8],
        artifact: Artifact,
        open: impl Fn(&Path) -> Option<T>,
    ) -> Option<T> {
        let cache = self.cache.as_ref().filter(|_| (1..=MAX_BUILD_ID_BYTES).contains(&build_id.len()))?;
        let build_id = to_hex(build_id);
        let path = cache.path(&build_id, artifact);
        if let Some(cached) = open(&path) {
            return Some(cached);
        }
        let config = self.config?;
        let request =
            Arc::clone(self.state().requests.entry(path.clone()).or_insert_with(|| Once::new().into()));
        request.call_once(|| {
            if !cache.is_recent_miss(&path) {
                let resource = format!("buildid/{build_id}/{}", artifact.name());
                self.ask_servers(config, cache, &resource, &path, &|file| open(file).is_some());
            }
        });
        open(&path)
    }

    /// Erases the progress bar, and says what has gone wrong.
    pub fn finish(self) {
        if let Some(started) = self.started.get() {
            started.progress.finish_and_clear();
        }
        for notice in &self.state().notices {
            console::tell(notice);
        }
    }

    fn ask_servers(
        &self,
        config: &Config,
        cache: &Cache,
        resource: &str,
        path: &Path,
        is_right: &dyn Fn(&Path) -> bool,
    ) {
        let mut is_miss = true;
        for server in &config.servers {
            let url = format!("{server}/{resource}");
            let [server_record, file_record] = [server, &url].map(|url| timeout_record(config, cache, url));
            let time_left = self.started.get().map_or(config.max_time, |started| {
                started.deadline.saturating_duration_since(Instant::now())
            });
            let outcome = if cache.is_recent_miss(&server_record)
                || cache.is_recent_miss(&file_record)
                || time_left.is_zero()
            {
                Err(TransferError::TimedOut)
            } else {
                let outcome = self.download(config, cache, &url, path, is_right);
                // A request is not to blame if most of the time had gone to others. Without a record, the next
                // command only waits again.
                let _ = match outcome {
                    Err(TransferError::TimedOut) if time_left >= config.timeout.min(config.max_time / 2) => {
                        cache.record_miss(&server_record)
                    }
                    Err(TransferError::TooSlow) if time_left >= config.max_time / 2 => {
                        cache.record_miss(&file_record)
                    }
                    _ => Ok(()),
                };
                outcome
            };
            match outcome {
                Ok(()) => return,
                Err(TransferError::NotFound) => {}
                Err(error) => {
                    is_miss = false;
                    let notice =
                        format!("some debug files did not come from {}: {error}", without_login(server));
                    self.state().notices.insert(notice);
                }
            }
        }
        if is_miss && let Err(error) = cache.record_miss(path) {
            log::info!("cannot write {}: {error}", path.display());
        }
    }

    fn download(
        &self,
        config: &Config,
        cache: &Cache,
        url: &str,
        path: &Path,
        is_right: &dyn Fn(&Path) -> bool,
    ) -> Result<(), TransferError> {
        let Started { deadline, progress } = self.started.get_or_init(|| {
            self.outer_progress.finish_and_clear();
            Started { deadline: Instant::now() + config.max_time, progress: console::download_progress() }
        });
        log::info!("asking for {}", without_login(url));
        let file = cache.create_temporary()?;
        let time_left = deadline.saturating_duration_since(Instant::now());
        transfer::download(url, config, time_left, file.as_file(), progress)?;
        if !is_right(file.path()) {
            return Err(TransferError::WrongFile);
        }
        Ok(cache.keep(file, path)?)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Returns the path of the file which records that a server, or one file of it, has timed out, so that not
/// every command waits for it. The name depends on the limits, so that the server is asked again as soon as they are raised.
fn timeout_record(config: &Config, cache: &Cache, url: &str) -> PathBuf {
    let key = format!("{} {:?} {:?}", without_login(url), config.timeout, config.max_time);
    cache.directory.join(format!("perftap-timeout-{:08x}", crc32fast::hash(key.as_bytes())))
}
