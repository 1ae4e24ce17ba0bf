//! A local folder that holds a trace, or a file, until a store has all of it.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use tracer_store::{Error, Manifest, held};

use crate::upload::{Upload, send_file};
use crate::{Location, Store, Url, settings};

/// As often as a capture writes.
const INTERVAL: Duration = Duration::from_secs(2);
/// How long the last upload is tried for.
const PATIENCE: Duration = Duration::from_secs(10);
const DESTINATION: &str = "destination";
const CONTENT: &str = "content";

/// It stays on disk unless [`Self::remove`] is called.
pub struct Spool {
    pub store: Arc<Store>,
    pub folder: PathBuf,
    /// Dropping the sender has the thread hand its upload back.
    background: Option<(Sender<()>, JoinHandle<Upload>)>,
    _lock: File,
}

impl Spool {
    pub fn create(url: Url) -> Result<Self> {
        let parent = settings::folder("XDG_STATE_HOME", ".local/state", "spool")?;
        let store = Store::open(url)?;
        let make = || -> Result<PathBuf> {
            fs::create_dir_all(&parent)?;
            let folder = tempfile::Builder::new()
                .prefix("")
                .permissions(Permissions::from_mode(0o700))
                .tempdir_in(&parent)?
                .keep();
            fs::write(folder.join(DESTINATION), store.url.to_string())?;
            Ok(folder)
        };
        let remedy = || format!("cannot spool in {parent:?} (set XDG_STATE_HOME to another place)");
        Self::at(make().with_context(remedy)?, store)
    }

    /// One that an earlier command left behind.
    pub fn reopen(folder: &Path) -> Result<Self> {
        let destination = fs::read_to_string(folder.join(DESTINATION)).unwrap_or_default();
        let Location::Remote(url) = Location::of(Path::new(&destination))? else {
            bail!("{folder:?} is no spool: give the folder that the failed upload named");
        };
        if let Err(newer @ Error::NewerVersion { .. }) = Manifest::read(&folder.join(CONTENT)) {
            return Err(newer.into());
        }
        Self::at(folder.to_owned(), Store::open(url)?)
    }

    fn at(folder: PathBuf, store: Store) -> Result<Self> {
        let lock = File::open(folder.join(DESTINATION))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("{folder:?} belongs to a systrace that still runs, and uploads it: let it end");
        }
        Ok(Self {
            store: Arc::new(store),
            folder,
            background: None,
            _lock: lock,
        })
    }

    /// Where to write the trace or the file. Nothing is there at first.
    pub fn content(&self) -> PathBuf {
        self.folder.join(CONTENT)
    }

    /// Uploads a trace as it grows. `say` is told when that fails, and when it works again.
    pub fn upload_meanwhile(&mut self, say: fn(&str)) {
        let (running, stopped) = channel();
        let (mut upload, folder) = (self.upload(), self.folder.clone());
        let thread = thread::spawn(move || {
            let mut is_failing = false;
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let error = upload.advance(false).err();
                match (std::mem::replace(&mut is_failing, error.is_some()), error) {
                    (false, Some(error)) => say(&format!(
                        "warning: {error:#}. The trace waits in {}, and the upload is tried again",
                        folder.display()
                    )),
                    (true, None) => say("the upload has caught up"),
                    _ => {}
                }
            }
            upload
        });
        self.background = Some((running, thread));
    }

    /// Uploads the rest, with the rows that a failed capture held.
    pub fn finish(&mut self) -> Result<()> {
        let mut upload = match self.background.take() {
            Some((running, thread)) => {
                drop(running);
                thread.join().map_err(|_| anyhow!("the upload failed"))?
            }
            None => self.upload(),
        };
        let (content, start) = (self.content(), Instant::now());
        held::recover(&content).with_context(|| format!("cannot write to {content:?}"))?;
        loop {
            let outcome = match content.is_file() {
                true => self.store.run(send_file(&self.store, &content, "")),
                false => upload.advance(true),
            };
            if outcome.is_ok() || start.elapsed() > PATIENCE {
                return outcome;
            }
            thread::sleep(INTERVAL);
        }
    }

    pub fn remove(self) {
        // What is left takes room, and harms nothing.
        let _ = fs::remove_dir_all(&self.folder);
    }

    fn upload(&self) -> Upload {
        Upload::new(Arc::clone(&self.store), self.content())
    }
}
