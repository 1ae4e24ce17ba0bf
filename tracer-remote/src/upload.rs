//! Brings a store up to date with a folder that is still being written.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use object_store::{ObjectStoreExt, WriteMultipart};
use tracer_store::registry::{self, Entry};
use tracer_store::{Manifest, manifest};
use walkdir::WalkDir;

use crate::store::{PARALLEL, Store};

/// A larger file goes up in pieces of this size.
const PIECE_BYTES: u64 = 8 << 20;

/// A part that changes is replaced by a new file.
type Version = (u64, u64, Option<SystemTime>);

pub struct Upload {
    store: Arc<Store>,
    folder: PathBuf,
    /// By the path within the trace.
    sent: BTreeMap<String, Version>,
    has_manifest: bool,
}

impl Upload {
    pub fn new(store: Arc<Store>, folder: PathBuf) -> Self {
        Self {
            store,
            folder,
            sent: BTreeMap::new(),
            has_manifest: false,
        }
    }

    /// Sends what has changed. The store never says more of the trace than it holds: a writer's
    /// entry goes first while it runs, and last once it is complete.
    pub fn advance(&mut self, is_final: bool) -> Result<()> {
        let files = self.files()?;
        let is_new = |(name, version): &(&String, &Version)| self.sent.get(*name) != Some(*version);
        let new = files
            .iter()
            .filter(is_new)
            .map(|(name, version)| (name.clone(), *version));
        let (entries, parts): (Vec<_>, Vec<_>) =
            new.partition(|it| it.0.starts_with(registry::FOLDER));
        for (name, version) in &entries {
            if let Ok(json) = fs::read(self.folder.join(name))
                && !Entry::parse(&json).complete
            {
                self.put(name, json)?;
                self.sent.insert(name.clone(), *version);
            }
        }
        if !self.has_manifest && !files.is_empty() {
            self.put(manifest::FILE, Manifest::new(false).json())?;
            self.has_manifest = true;
        }
        self.send(parts)?;
        let gone = self.sent.keys().filter(|it| !files.contains_key(*it));
        for name in gone.cloned().collect::<Vec<_>>() {
            self.delete(&name)?;
            self.sent.remove(&name);
        }
        if is_final && self.has_manifest {
            self.send(entries)?;
            self.settle(files.is_empty())?;
        }
        Ok(())
    }

    fn settle(&self, has_withdrawn: bool) -> Result<()> {
        let writers = self.store.writers()?;
        if has_withdrawn && writers.is_empty() {
            return self.delete(manifest::FILE);
        }
        let is_whole = has_withdrawn || Manifest::read(&self.folder)?.complete;
        if is_whole && writers.iter().all(|it| it.complete) {
            self.put(manifest::FILE, Manifest::new(true).json())?;
        }
        Ok(())
    }

    fn files(&self) -> Result<BTreeMap<String, Version>> {
        let mut files = BTreeMap::new();
        for entry in WalkDir::new(&self.folder).min_depth(2) {
            let found = entry.and_then(|it| Ok((it.metadata()?, it)));
            let (metadata, entry) = match found.map_err(io::Error::from) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                found => found.with_context(|| format!("cannot read {:?}", self.folder))?,
            };
            let name = entry.path().strip_prefix(&self.folder)?.to_string_lossy();
            if metadata.is_file() && !name.split('/').any(|it| it.starts_with('.')) {
                let version = (metadata.ino(), metadata.len(), metadata.modified().ok());
                files.insert(name.into_owned(), version);
            }
        }
        Ok(files)
    }

    fn send(&mut self, files: Vec<(String, Version)>) -> Result<()> {
        let Self {
            store,
            folder,
            sent,
            ..
        } = self;
        let sending = stream::iter(files).map(async |(name, version)| {
            let outcome = send_file(store, &folder.join(&name), &name).await;
            outcome.map(|()| (name, version))
        });
        let mut sending = std::pin::pin!(sending.buffer_unordered(PARALLEL));
        store.run(async {
            while let Some(outcome) = sending.next().await {
                sent.extend([outcome?]);
            }
            Ok(())
        })
    }

    fn put(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let (store, key) = (&self.store, self.store.key(name)?);
        store.run(async { Ok(store.client.put(&key, bytes.into()).await.map(drop)?) })
    }

    fn delete(&self, name: &str) -> Result<()> {
        let (store, key) = (&self.store, self.store.key(name)?);
        store.run(async { Ok(store.client.delete(&key).await?) })
    }
}

/// An empty `name` is the URL itself. A file that `--keep` has dropped meanwhile is left out.
pub async fn send_file(store: &Store, path: &Path, name: &str) -> Result<()> {
    let mut file = match fs::File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        file => file.with_context(|| format!("cannot read {path:?}"))?,
    };
    let mut next_piece = || -> Result<Vec<u8>> {
        let mut piece = Vec::new();
        let read = (&mut file).take(PIECE_BYTES).read_to_end(&mut piece);
        read.map(|_| piece)
            .with_context(|| format!("cannot read {path:?}"))
    };
    let (key, mut piece) = (store.key(name)?, next_piece()?);
    if (piece.len() as u64) < PIECE_BYTES {
        return Ok(store.client.put(&key, piece.into()).await.map(drop)?);
    }
    let upload = store.client.put_multipart(&key).await?;
    let mut upload = WriteMultipart::new_with_chunk_size(upload, PIECE_BYTES as usize);
    while !piece.is_empty() {
        upload.wait_for_capacity(4).await?;
        upload.put(piece.into());
        piece = next_piece()?;
    }
    Ok(upload.finish().await.map(drop)?)
}
